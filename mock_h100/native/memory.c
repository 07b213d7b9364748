// Device memory and pinned memory are anonymous mappings, which cost nothing until they are written.
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "mock.h"

enum { PAGE = 2 << 20, MOST_MAPPINGS = 1 << 16 };
static const long CONTEXT_BYTES = 2L << 30;  // what the CUDA context and NCCL take of a real card

static struct mapping {
  char *start;
  size_t bytes;
  enum place place;
} mappings[MOST_MAPPINGS];
static int mapping_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *map_memory(size_t bytes, enum place place) {
  char *region = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  pthread_mutex_lock(&lock);
  if (region == MAP_FAILED || mapping_count == MOST_MAPPINGS) {
    perror("The mock H100 cannot map more memory");
    abort();
  }
  char *start = region + (PAGE - (uintptr_t)region % PAGE) % PAGE;
  mappings[mapping_count++] = (struct mapping){start, bytes, place};
  pthread_mutex_unlock(&lock);
  return start;
}

size_t unmap_memory(void *start) {
  size_t bytes = 0;
  pthread_mutex_lock(&lock);
  for (int index = 0; index < mapping_count; index++) {
    if (mappings[index].start == start) {
      bytes = mappings[index].bytes;
      munmap(start, bytes);
      mappings[index] = mappings[--mapping_count];
      break;
    }
  }
  pthread_mutex_unlock(&lock);
  return bytes;
}

enum place place_of(const void *pointer) {
  enum place place = UNREGISTERED;
  pthread_mutex_lock(&lock);
  for (int index = 0; index < mapping_count; index++) {
    if ((uintptr_t)pointer - (uintptr_t)mappings[index].start < mappings[index].bytes) {
      place = mappings[index].place;
    }
  }
  pthread_mutex_unlock(&lock);
  return place;
}

static long free_bytes(void) { return mock_card.total_bytes - CONTEXT_BYTES - mock_card.used_bytes; }

int reserve_device_bytes(size_t bytes) {
  if ((long)bytes > free_bytes()) {
    return OUT_OF_MEMORY;
  }
  ADD(used_bytes, bytes);
  return SUCCESS;
}

void copy_if_short(void *target, const void *source, size_t bytes) {
  if (bytes <= (size_t)mock_card.copy_limit) {
    memmove(target, source, bytes);
  }
}

// The runtime API.

int cudaMemGetInfo(size_t *free, size_t *total) {
  *free = free_bytes();
  *total = mock_card.total_bytes;
  return SUCCESS;
}

int cudaMalloc(void **pointer, size_t bytes) {
  if (reserve_device_bytes(bytes) != SUCCESS) {
    return fail(OUT_OF_MEMORY);
  }
  *pointer = map_memory(bytes, DEVICE);
  return SUCCESS;
}

int cudaFree(void *pointer) {
  ADD(used_bytes, -unmap_memory(pointer));
  return SUCCESS;
}

int cudaHostAlloc(void **pointer, size_t bytes) {
  *pointer = map_memory(bytes, PINNED);
  ADD(pinned_bytes, bytes);
  return SUCCESS;
}

int cudaMallocHost(void **pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes); }

int cudaFreeHost(void *pointer) {
  ADD(pinned_bytes, -unmap_memory(pointer));
  return SUCCESS;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
  attributes->type = (enum cudaMemoryType)place_of(pointer);
  attributes->device = 0;
  attributes->devicePointer = attributes->hostPointer = pointer;
  return SUCCESS;
}

int cudaMemcpy(void *target, const void *source, size_t bytes) {
  copy_if_short(target, source, bytes);
  return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t bytes) {
  ADD(launches, 1);
  return cudaMemcpy(target, source, bytes);
}

int cudaMemsetAsync(void *target, int value, size_t bytes) {
  ADD(launches, 1);
  if (bytes <= (size_t)mock_card.copy_limit) {
    memset(target, value, bytes);
  }
  return SUCCESS;
}

// The driver API, through which torch's expandable segments reserve addresses and back them page by page.

int cuMemAddressReserve(void **pointer, size_t bytes) {
  *pointer = map_memory(bytes, DEVICE);
  return SUCCESS;
}

int cuMemAddressFree(void *pointer) {
  unmap_memory(pointer);
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *bytes) {
  *bytes = PAGE;
  return SUCCESS;
}

int cuMemCreate(size_t **handle, size_t bytes) {
  if (reserve_device_bytes(bytes) != SUCCESS) {
    return OUT_OF_MEMORY;
  }
  *handle = malloc(sizeof(size_t));
  **handle = bytes;
  return SUCCESS;
}

int cuMemRelease(size_t *handle) {
  ADD(used_bytes, -*handle);
  free(handle);
  return SUCCESS;
}

int cuMemUnmap(void *start, size_t bytes) {
  madvise(start, bytes, MADV_DONTNEED);
  return SUCCESS;
}

// Triton asks this of each tensor, and refuses one that the card cannot reach.
int cuPointerGetAttribute(void **device_pointer, int attribute, void *pointer) {
  *device_pointer = pointer;
  return place_of(pointer) == UNREGISTERED ? INVALID_VALUE : SUCCESS;
}
