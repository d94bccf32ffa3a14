/* A stand-in for libamdhip64.so. The compiler checks each definition against AMD's own declaration, and
   structures are read and written in AMD's layouts. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "forward.h"

int launches_clusters = 1;

hipError_t hipInit(unsigned flags) { return flags ? hipErrorInvalidValue : hipSuccess; }
hipError_t hipRuntimeGetVersion(int *version) { return *version = HIP_VERSION, hipSuccess; }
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
hipError_t hipMemGetInfo(size_t *free, size_t *total) { return ASK("memory_info", W(free), W(total)); }
hipError_t hipHostMalloc(void **address, size_t size, unsigned flags) {
  if (flags != (hipHostMallocMapped | hipHostMallocCoherent)) return hipErrorInvalidValue;
  return ASK("allocate_mapped", W(address), size);
}
hipError_t hipHostGetDevicePointer(void **address, void *host, unsigned flags) {
  return *address = host, hipSuccess;
}
hipError_t hipHostFree(void *address) { return ASK("free_mapped", W(address)); }

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  return flags == hipStreamNonBlocking ? ASK("create_stream", W(stream)) : hipErrorInvalidValue;
}
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return flags & ~hipEventDisableTiming ? hipErrorInvalidValue : ASK("create_event", W(event), !flags);
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return ASK("record", W(event), W(stream)); }
hipError_t hipEventQuery(hipEvent_t event) { return ASK("query", W(event), hipErrorNotReady); }
hipError_t hipEventElapsedTime(float *time, hipEvent_t first, hipEvent_t second) {
  return ASK("elapsed", W(time), W(first), W(second));
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return flags ? hipErrorInvalidValue : ASK("wait", W(stream), W(event));
}
hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  return kind == hipMemcpyDefault ? ASK("copy", W(to), W(from), size, W(stream)) : hipErrorInvalidValue;
}
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *data) {
  return ASK("call_on_host", W(stream), W(function), W(data));
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return mode == hipStreamCaptureModeRelaxed ? ASK("begin_capture", W(stream)) : hipErrorInvalidValue;
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return ASK("capture_status", W(stream), W(status), hipStreamCaptureStatusActive);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
  return ASK("end_capture", W(stream), W(graph));
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *ready, hipGraph_t graph, unsigned long long flags) {
  return flags ? hipErrorInvalidValue : ASK("instantiate", W(ready), W(graph));
}
hipError_t hipGraphLaunch(hipGraphExec_t ready, hipStream_t stream) {
  return ASK("launch_graph", W(ready), W(stream));
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return ASK("destroy_graph", W(graph)); }
hipError_t hipGraphExecDestroy(hipGraphExec_t ready) { return ASK("destroy_graph", W(ready)); }
