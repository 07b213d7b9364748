// cuBLAS, cuDNN's back end and NCCL. The front end of cuDNN is compiled into torch, and checks its graphs for real.
#include <stdint.h>
#include <stdlib.h>

#include "mock.h"

static int count_launch(void) {
  ADD(launches, 1);
  return SUCCESS;
}

// cuBLAS.

int cublasCreate_v2(void **handle) {
  *handle = new_handle();
  return SUCCESS;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return SUCCESS;
}

int cublasGemmEx(void) { return count_launch(); }
int cublasGemmStridedBatchedEx(void) { return count_launch(); }
int cublasLtMatmul(void) { return count_launch(); }

// cuDNN accepts every graph, and offers one engine for it. The numbers are those of cudnn_graph.h.

enum { EXECUTION_PLAN_DESCRIPTOR = 5 };
enum { TYPE_INT64 = 3, TYPE_BEHAVIOR_NOTE = 23 };
enum { ENGINEHEUR_RESULTS = 202, ENGINECFG_ENGINE = 300, EXECUTION_PLAN_ENGINE_CONFIG = 401 };

size_t cudnnGetVersion(void) { return CUDNN_RELEASE; }
size_t cudnnGetCudartVersion(void) { return CUDA_RELEASE; }
const char *cudnnGetErrorString(void) { return "an error of cuDNN on the mock H100"; }
int cudnnCreate(void **handle) { return cublasCreate_v2(handle); }
int cudnnBackendExecute(void) { return count_launch(); }

int cudnnGetProperty(int property, int *value) {
  int major_minor_patch[] = {CUDNN_RELEASE / 10000, CUDNN_RELEASE / 100 % 100, CUDNN_RELEASE % 100};
  *value = major_minor_patch[property];
  return SUCCESS;
}

void cudnnGetLastErrorString(char *message) { message[0] = '\0'; }

int cudnnBackendCreateDescriptor(int type, int **descriptor) {
  *descriptor = malloc(sizeof(int));
  **descriptor = type;
  return SUCCESS;
}

int cudnnBackendDestroyDescriptor(int *descriptor) {
  free(descriptor);
  return SUCCESS;
}

int cudnnBackendFinalize(int *descriptor) {
  if (*descriptor == EXECUTION_PLAN_DESCRIPTOR) {
    ADD(cudnn_plans, 1);
  }
  return SUCCESS;
}

int cudnnBackendGetAttribute(int *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
  int is_number = type == TYPE_INT64 || type == TYPE_BEHAVIOR_NOTE;
  int is_engine = name == ENGINEHEUR_RESULTS || name == ENGINECFG_ENGINE || name == EXECUTION_PLAN_ENGINE_CONFIG;
  if (count) {
    *count = is_number || is_engine;
  }
  if (wanted && values && type == TYPE_INT64) {
    *(int64_t *)values = 0;
  }
  if (wanted && values && type == TYPE_BEHAVIOR_NOTE) {
    *(int *)values = 0;
  }
  return SUCCESS;
}

// NCCL opens no socket. Every other rank is taken to hold what this one holds.

struct communicator {
  int size, rank;
};

struct unique_id {
  char bytes[128];
};

static struct communicator *new_communicator(int size, int rank) {
  struct communicator *made = malloc(sizeof *made);
  *made = (struct communicator){size, rank};
  return made;
}

int ncclCommInitRankConfig(struct communicator **made, int size, struct unique_id id, int rank) {
  *made = new_communicator(size, rank);
  return SUCCESS;
}

// A real split learns its size from the other ranks.
int ncclCommSplit(struct communicator *parent, int color, int rank, struct communicator **made) {
  *made = color < 0 ? NULL : new_communicator(mock_card.next_group_size, rank);
  return SUCCESS;
}

int ncclCommCount(struct communicator *group, int *size) {
  *size = group->size;
  return SUCCESS;
}

int ncclCommUserRank(struct communicator *group, int *rank) {
  *rank = group->rank;
  return SUCCESS;
}

int ncclCommGetAsyncError(struct communicator *group, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

static int count_collective(void) {
  ADD(collectives, 1);
  return SUCCESS;
}

int ncclAllGather(const void *sent, char *received, size_t count, int type, struct communicator *group) {
  static const size_t ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  size_t bytes = count * ITEM_BYTES[type];
  for (int rank = 0; rank < group->size && bytes * group->size <= (size_t)mock_card.copy_limit; rank++) {
    copy_if_short(received + rank * bytes, sent, bytes);
  }
  return count_collective();
}

int ncclAllReduce(void) { return count_collective(); }
int ncclReduceScatter(void) { return count_collective(); }
int ncclAlltoAll(void) { return count_collective(); }
int ncclSend(void) { return count_collective(); }
