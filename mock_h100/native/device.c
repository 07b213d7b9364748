// What the card says of itself: an H100 with 80 GB, and the only device of its node.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdio.h>
#include <string.h>

#include "mock.h"

struct card mock_card = {.total_bytes = 81559L << 20, .copy_limit = 1 << 20, .next_group_size = 1};

static __thread int last_error;

int fail(int error) { return last_error = error; }

void *new_handle(void) {
  static long last_handle = 4096;
  return (void *)__atomic_add_fetch(&last_handle, 64, __ATOMIC_RELAXED);
}

int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_BYTES_PER_BLOCK;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrClusterLaunch:
    case 102: return 1;  // Only the driver API names this one: virtual memory management.
    default: return 0;
  }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, "NVIDIA H100 80GB HBM3");
  card->totalGlobalMem = mock_card.total_bytes;
  card->major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = device_attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = SHARED_BYTES_PER_BLOCK;
  card->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  card->unifiedAddressing = card->cooperativeLaunch = card->clusterLaunch = 1;
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return SUCCESS;
}

// Defines a function whose first parameter gets a constant.
#define ANSWERS(name, value) \
  int name(int *answer) {    \
    *answer = value;         \
    return SUCCESS;          \
  }

ANSWERS(cudaGetDeviceCount, 1)
ANSWERS(cuDeviceGetCount, 1)
ANSWERS(cudaGetDevice, 0)
ANSWERS(cuCtxGetDevice, 0)
ANSWERS(cuDeviceGet, 0)
ANSWERS(cudaDriverGetVersion, CUDA_RELEASE)
ANSWERS(cudaRuntimeGetVersion, CUDA_RELEASE)
ANSWERS(cuDriverGetVersion, CUDA_RELEASE)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(ncclGetVersion, NCCL_RELEASE)

int cudaDeviceGetAttribute(int *value, int attribute) {
  *value = device_attribute(attribute);
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return SUCCESS;
}

int cuCtxGetCurrent(void **context) {
  *context = &mock_card;
  return SUCCESS;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

const char *cudaGetErrorString(int error) {
  switch (error) {
    case OUT_OF_MEMORY: return "out of memory";
    case INVALID_CONFIGURATION: return "invalid configuration argument";
    default: return "an error on the mock H100";
  }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cuGetErrorString(int error, const char **text) {
  *text = cudaGetErrorString(error);
  return SUCCESS;
}

static int succeed(void) { return SUCCESS; }

// Torch looks the driver's functions up by name. Where a function has a second version, it means that one.
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
  char second_version[256];
  snprintf(second_version, sizeof second_version, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, second_version);
  if (!*function) {
    *function = dlsym(RTLD_DEFAULT, name);
  }
  if (!*function) {
    *function = succeed;
  }
  if (status) {
    *status = SUCCESS;
  }
  return SUCCESS;
}

int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}
