// The management library, which is a file of its own because torch opens it by name.

int nvmlDeviceGetCount_v2(int *count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void *device, int *count) {
  *count = 0;
  return 0;
}

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 0; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 0; }
