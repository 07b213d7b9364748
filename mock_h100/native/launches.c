// Kernels are checked against the card's limits and counted, but do not run. Events follow that count.
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

int check_launch(dim3 grid, dim3 block, size_t shared_bytes) {
  ADD(launches, 1);
  unsigned long threads = (unsigned long)block.x * block.y * block.z;
  int is_empty = !grid.x || !grid.y || !grid.z || !threads;
  int is_too_large = grid.x > 2147483647u || grid.y > 65535 || grid.z > 65535 || threads > 1024;
  if (is_empty || is_too_large || shared_bytes > SHARED_BYTES_PER_BLOCK) {
    fprintf(stderr, "The mock H100 refuses a grid of %u x %u x %u blocks, with %lu threads and %zu shared bytes.\n",
            grid.x, grid.y, grid.z, threads, shared_bytes);
    ADD(refused_launches, 1);
    return fail(INVALID_CONFIGURATION);
  }
  return SUCCESS;
}

// Kernels that nvcc compiled. `<<<...>>>` pushes its arguments, and the kernel's host stub pops them.

static __thread struct {
  dim3 grid, block;
  size_t shared_bytes;
  void *stream;
} pushed;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed.grid = grid;
  pushed.block = block;
  pushed.shared_bytes = shared_bytes;
  pushed.stream = stream;
  return SUCCESS;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return SUCCESS;
}

void *__cudaRegisterFatBinary(void) { return calloc(1, 64); }

int __cudaGetKernel(void **kernel, void *host_function) {
  *kernel = host_function;
  return SUCCESS;
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
  return check_launch(grid, block, shared_bytes);
}

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
  return check_launch(grid, block, shared_bytes);
}

int cudaLaunchKernelExC(cudaLaunchConfig_t *config) {
  return check_launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .numRegs = 32,
      .ptxVersion = 90,
      .binaryVersion = 90,
      .maxDynamicSharedSizeBytes = SHARED_BYTES_PER_BLOCK,
  };
  return SUCCESS;
}

// Kernels that are compiled while the program runs, as Triton's are.

struct driver_launch {  // the first fields of CUlaunchConfig
  dim3 grid, block;
  unsigned shared_bytes;
};

int cuModuleLoadData(void **module) {
  *module = new_handle();
  return SUCCESS;
}

int cuModuleGetFunction(char **function, void *module, const char *name) {
  *function = strdup(name);
  return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute) {
  enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
  *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == REGISTERS ? 32 : 0;
  return SUCCESS;
}

// torch.compile launches its kernels by this call, and not by Triton's.
int cuLaunchKernel(void) {
  ADD(launches, 1);
  ADD(inductor_launches, 1);
  return SUCCESS;
}

// The first argument of a Triton kernel is a tensor. On a real card, a null pointer there ends the process.
int cuLaunchKernelEx(struct driver_launch *launch, const char *name, void **arguments) {
  ADD(triton_launches, 1);
  if (*(void **)arguments[0] == NULL) {
    fprintf(stderr, "The mock H100 was asked to run %s on a null pointer.\n", name);
    ADD(null_launches, 1);
  }
  return check_launch(launch->grid, launch->block, launch->shared_bytes) == SUCCESS ? SUCCESS : INVALID_VALUE;
}

// Streams and events. An event holds the number of launches that came before it.

static long finished_launches;

int cudaStreamCreateWithFlags(void **stream) {
  *stream = new_handle();
  return SUCCESS;
}

int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreateWithFlags(stream); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaStreamSynchronize(void) {
  ADD(host_syncs, 1);
  finished_launches = mock_card.launches;
  return SUCCESS;
}

int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }

int cudaEventCreate(long **event) {
  *event = calloc(1, sizeof(long));
  return SUCCESS;
}

int cudaEventCreateWithFlags(long **event) { return cudaEventCreate(event); }

int cudaEventDestroy(long *event) {
  free(event);
  return SUCCESS;
}

int cudaEventRecord(long *event) {
  *event = mock_card.launches;
  return SUCCESS;
}

int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }

int cudaEventQuery(long *event) {
  return *event <= finished_launches || *event <= mock_card.launches - mock_card.lag ? SUCCESS : NOT_READY;
}

int cudaEventSynchronize(long *event) {
  ADD(host_syncs, 1);
  if (*event > finished_launches) {
    finished_launches = *event;
  }
  return SUCCESS;
}

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return SUCCESS;
}
