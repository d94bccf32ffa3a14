/* A stand-in for libcuda.so.1. The compiler checks each definition against NVIDIA's own declaration,
   and cuda.h gives each the versioned symbol that the real driver exports. */
#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdlib.h>

#include "forward.h"

int driver_version = CUDA_VERSION;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_version, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock refusal", CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **name) { return *name = "CUDA_ERROR_MOCK", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return ASK("count", W(count)); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  char chip[256];
  int units;
  return ASK("describe", W(device), W(name), W(chip), W(&units));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  char name[256], chip[256];
  CUresult result = ASK("describe", W(device), W(name), W(chip), W(value));
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = atoi(chip + 3) / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = atoi(chip + 3) % 10;
  else if (attribute != CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return CUDA_ERROR_INVALID_VALUE;
  return result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)W(device + 1), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return ASK("push", W(context) - 1); }
CUresult cuCtxPopCurrent(CUcontext *context) { return ASK("pop", 0); }
CUresult cuCtxSynchronize(void) { return ASK("synchronize", 0); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return ASK("exchange_capture_mode", W(mode), CU_STREAM_CAPTURE_MODE_RELAXED);
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return ASK("load", W(module), W(image)); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return ASK("get_function", W(function), W(module), W(name));
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return ASK("allow_shared_bytes", W(function), value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned across, unsigned down, unsigned deep, unsigned x,
                        unsigned y, unsigned z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
  if (extra || y != 1 || z != 1) return CUDA_ERROR_INVALID_VALUE;
  return ASK("launch", W(function), across, down, deep, x, shared, W(stream), W(parameters), 1, 1, 1);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  static const int itemsizes[32] = {[CU_TENSOR_MAP_DATA_TYPE_UINT8] = 1, [CU_TENSOR_MAP_DATA_TYPE_UINT16] = 2,
                                    [CU_TENSOR_MAP_DATA_TYPE_UINT32] = 4, [CU_TENSOR_MAP_DATA_TYPE_UINT64] = 8};
  static const int spans[32] = {[CU_TENSOR_MAP_SWIZZLE_32B] = 32, [CU_TENSOR_MAP_SWIZZLE_64B] = 64,
                                [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
  if (W(map) % 64 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
      promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
    return CUDA_ERROR_INVALID_VALUE;
  return ASK("encode_map", W(map), W(address), itemsizes[type], rank, spans[swizzle], W(sizes), W(strides),
             W(box), W(steps));
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  return ASK("allocate", W(address), size, W(stream));
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return ASK("free", address, W(stream)); }
CUresult cuMemGetInfo(size_t *free, size_t *total) { return ASK("memory_info", W(free), W(total)); }
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP)) return CUDA_ERROR_INVALID_VALUE;
  return ASK("allocate_mapped", W(address), size);
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
  return *address = W(host), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) { return ASK("free_mapped", W(address)); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return flags == CU_STREAM_NON_BLOCKING ? ASK("create_stream", W(stream)) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
  if (flags & ~CU_EVENT_DISABLE_TIMING) return CUDA_ERROR_INVALID_VALUE;
  return ASK("create_event", W(event), !flags);
}
CUresult cuEventRecord(CUevent event, CUstream stream) { return ASK("record", W(event), W(stream)); }
CUresult cuEventQuery(CUevent event) { return ASK("query", W(event), CUDA_ERROR_NOT_READY); }
#undef cuEventElapsedTime /* the symbol that drivers before CUDA 12.8 have too */
CUresult cuEventElapsedTime(float *time, CUevent first, CUevent second) {
  return ASK("elapsed", W(time), W(first), W(second));
}
static const PFN_cuEventElapsedTime_v2000 checked = cuEventElapsedTime;
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return flags ? CUDA_ERROR_INVALID_VALUE : ASK("wait", W(stream), W(event));
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return ASK("copy", to, from, size, W(stream));
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  return ASK("call_on_host", W(stream), W(function), W(data));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? ASK("begin_capture", W(stream)) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return ASK("capture_status", W(stream), W(status), CU_STREAM_CAPTURE_STATUS_ACTIVE);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return ASK("end_capture", W(stream), W(graph)); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) {
  return flags ? CUDA_ERROR_INVALID_VALUE : ASK("instantiate", W(ready), W(graph));
}
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) { return ASK("launch_graph", W(ready), W(stream)); }
CUresult cuGraphDestroy(CUgraph graph) { return ASK("destroy_graph", W(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return ASK("destroy_graph", W(ready)); }
