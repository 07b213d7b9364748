// What the parts of the mock share. Its functions replace those of CUDA's libraries through LD_PRELOAD.
// A function declares only the leading parameters that it reads, which the C calling convention allows.
#pragma once
#include <stddef.h>
#include <vector_types.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, NOT_READY = 600 };
enum { CUDA_RELEASE = 13000, SHARED_BYTES_PER_BLOCK = 232448 };

// The values are those of `enum cudaMemoryType`.
enum place { UNREGISTERED = 0, PINNED = 1, DEVICE = 2 };

// `mock_h100/card.py` reads and sets these, so it lists the same fields in the same order.
struct card {
  long launches, inductor_launches, triton_launches, null_launches, refused_launches;
  long collectives, host_syncs, cudnn_plans;
  long used_bytes, pinned_bytes;
  long total_bytes;
  long copy_limit;  // Longer copies are left out, so that large tensors never get real pages.
  long lag;         // how many launches the card is behind the host, which makes events finish late
  long next_group_size;
};
extern struct card mock_card;

#define ADD(field, amount) __atomic_add_fetch(&mock_card.field, (amount), __ATOMIC_RELAXED)

void *new_handle(void);
int device_attribute(int attribute);
int check_launch(dim3 grid, dim3 block, size_t shared_bytes);
int fail(int error);

void *map_memory(size_t bytes, enum place place);
size_t unmap_memory(void *start);
enum place place_of(const void *pointer);
int reserve_device_bytes(size_t bytes);
void copy_if_short(void *target, const void *source, size_t bytes);
