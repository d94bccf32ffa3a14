/* A stand-in for libamdhip64.so. The compiler checks each definition against AMD's own declaration, and
   structures are read and written in AMD's layouts. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "forward.h"

int launches_clusters = 1;

hipError_t hipInit(unsigned flags) { return flags ? hipErrorInvalidValue : hipSuccess; }
hipError_t hipGetLastError(void) { return hipSuccess; }
const char *hipGetErrorString(hipError_t error) { return "mock refusal"; }
hipError_t hipGetDeviceCount(int *count) { return ASK("count", W(count)); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *facts, int ordinal) {
  memset(facts, 0, sizeof *facts);
  facts->clusterLaunch = launches_clusters;
  hipError_t result =
      ASK("describe", ordinal, W(facts->name), W(facts->gcnArchName), W(&facts->multiProcessorCount));
  strcat(facts->gcnArchName, ":sramecc+:xnack-");
  return result;
}

hipError_t hipGetDevice(int *ordinal) { return ASK("get_current", W(ordinal)); }
hipError_t hipSetDevice(int ordinal) { return ASK("set_current", ordinal); }
hipError_t hipDeviceSynchronize(void) { return ASK("synchronize", 0); }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  return ASK("exchange_capture_mode", W(mode), hipStreamCaptureModeRelaxed);
}
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  return ASK("load", W(module), W(image));
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return ASK("get_function", W(function), W(module), W(name));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned across, unsigned down, unsigned deep,
                                 unsigned x, unsigned y, unsigned z, unsigned shared, hipStream_t stream,
                                 void **parameters, void **extra) {
  if (extra || y != 1 || z != 1) return hipErrorInvalidValue;
  return ASK("launch", W(function), across, down, deep, x, shared, W(stream), W(parameters), 1, 1, 1);
}

hipError_t hipDrvLaunchKernelEx(const HIP_LAUNCH_CONFIG *how, hipFunction_t function, void **parameters,
                                void **extra) {
  const int cluster_dimension = 4; /* newer than some headers */
  if (extra || how->blockDimY != 1 || how->blockDimZ != 1) return hipErrorInvalidValue;
  if (how->numAttrs != 1 || how->attrs->id != cluster_dimension) return hipErrorInvalidValue;
  const unsigned *cluster = (const unsigned *)how->attrs->val.pad;
  return ASK("launch", W(function), how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
             how->sharedMemBytes, W(how->hStream), W(parameters), cluster[0], cluster[1], cluster[2]);
}

hipError_t hipMallocAsync(void **address, size_t size, hipStream_t stream) {
  return ASK("allocate", W(address), size, W(stream));
}
hipError_t hipFreeAsync(void *address, hipStream_t stream) { return ASK("free", W(address), W(stream)); }
hipError_t hipHostMalloc(void **address, size_t size, unsigned flags) {
  if (flags != (hipHostMallocMapped | hipHostMallocCoherent)) return hipErrorInvalidValue;
  return ASK("allocate_mapped", W(address), size);
}
hipError_t hipHostGetDevicePointer(void **address, void *host, unsigned flags) {
  return *address = host, hipSuccess;
}
