/* The part of Level Zero's ze_api.h that level_zero.c uses. A structure's first field is the number of its type. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ZE_OUT_OF_HOST_MEMORY = 0x70000002, ZE_OUT_OF_DEVICE_MEMORY = 0x70000003, ZE_UNSUPPORTED_SIZE = 0x78000009 };
enum { ZE_DEVICE = 0x3, ZE_COMPUTE = 0x4, ZE_QUEUE = 0xe, ZE_DEVICE_MEMORY = 0x15, ZE_HOST_MEMORY = 0x16 };
enum { ZE_MODULE = 0x1b, ZE_KERNEL = 0x1d, ZE_SPIRV = 0, ZE_SYNCHRONOUS = 1, ZE_ALL_KINDS_OF_MEMORY = 0x7 };

typedef struct {
  uint32_t type;
  void *next;
  char to_68[52];
  uint32_t cores_per_slice, slices;
  char to_112[36], name[256];
} ze_device;

typedef struct {
  uint32_t type;
  void *next;
  uint32_t limits[8], sub_group_size_count, sub_group_sizes[8];
} ze_compute;

typedef struct {
  uint32_t type;
  void *next;
  uint32_t group, index, flags, mode, priority;
} ze_queue;

typedef struct {
  uint32_t type;
  void *next;
  uint32_t flags, ordinal; /* host memory has only the flags */
} ze_memory;

typedef struct {
  uint32_t type;
  void *next;
  uint32_t format;
  size_t bytes;
  const void *image;
  const char *options;
  void *constants;
} ze_module;

typedef struct {
  uint32_t type;
  void *next;
  uint32_t flags;
  const char *name;
} ze_kernel;

#define LEVEL_ZERO_CALLS(CALL)                                                                                    \
  CALL(zeDeviceGetProperties, (void *device, ze_device *))                                                        \
  CALL(zeDeviceGetComputeProperties, (void *device, ze_compute *))                                                \
  CALL(zeCommandListCreateImmediate, (void *context, void *device, const ze_queue *, void **list))                \
  CALL(zeModuleCreate, (void *context, void *device, const ze_module *, void **module, void **log))               \
  CALL(zeModuleBuildLogGetString, (void *log, size_t *bytes, char *text))                                         \
  CALL(zeModuleBuildLogDestroy, (void *log))                                                                      \
  CALL(zeKernelCreate, (void *module, const ze_kernel *, void **kernel))                                          \
  CALL(zeKernelSetGroupSize, (void *kernel, uint32_t, uint32_t, uint32_t))                                        \
  CALL(zeKernelSetIndirectAccess, (void *kernel, uint32_t kinds))                                                 \
  CALL(zeKernelSetArgumentValue, (void *kernel, uint32_t number, size_t bytes, const void *value))                \
  CALL(zeCommandListAppendLaunchKernel, (void *list, void *kernel, const uint32_t *grid, void *, uint32_t, void *)) \
  CALL(zeCommandListAppendMemoryCopy, (void *list, void *to, const void *from, size_t, void *, uint32_t, void *)) \
  CALL(zeMemAllocDevice, (void *context, const ze_memory *, size_t bytes, size_t align, void *device, void **))   \
  CALL(zeMemAllocShared, (void *context, const ze_memory *, const ze_memory *, size_t, size_t, void *, void **))  \
  CALL(zeMemFree, (void *context, void *address))
