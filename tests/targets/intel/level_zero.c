/* A mock of Level Zero, compiled against its own header. It passes each call, as words, to machine.py. */
#include <level_zero/ze_api.h>

#include "../../runtime/mock_gpus/forward.h"

#define REQUIRE(condition) \
  if (!(condition)) return ZE_RESULT_ERROR_INVALID_ARGUMENT
#define IS(desc, type) ((desc)->stype == ZE_STRUCTURE_TYPE_##type && !(desc)->pNext)

uint32_t smallest_sub_group = 16;

ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *facts) {
  REQUIRE(IS(facts, DEVICE_PROPERTIES));
  *facts = (ze_device_properties_t){.numSlices = 5, .numSubslicesPerSlice = 4, .name = "Mock Arc"};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t device, ze_device_compute_properties_t *facts) {
  REQUIRE(IS(facts, DEVICE_COMPUTE_PROPERTIES));
  *facts = (ze_device_compute_properties_t){.numSubGroupSizes = 2, .subGroupSizes = {32, smallest_sub_group}};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc, ze_command_list_handle_t *list) {
  REQUIRE(IS(desc, COMMAND_QUEUE_DESC) && desc->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS && !desc->flags);
  return ASK("create_list", W(context), W(device), W(list));
}

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device, const ze_module_desc_t *desc,
                           ze_module_handle_t *module, ze_module_build_log_handle_t *log) {
  REQUIRE(IS(desc, MODULE_DESC) && desc->format == ZE_MODULE_FORMAT_IL_SPIRV && !desc->pConstants);
  *log = (void *)"the compiler's log";
  return ASK("create_module", W(desc->pInputModule), desc->inputSize, W(desc->pBuildFlags), W(module));
}

ze_result_t zeModuleBuildLogGetString(ze_module_build_log_handle_t log, size_t *bytes, char *text) {
  if (text) strncpy(text, (char *)log, *bytes);
  return *bytes = strlen((char *)log) + 1, ZE_RESULT_SUCCESS;
}

ze_result_t zeModuleBuildLogDestroy(ze_module_build_log_handle_t log) { return ZE_RESULT_SUCCESS; }

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc, ze_kernel_handle_t *kernel) {
  REQUIRE(IS(desc, KERNEL_DESC));
  return ASK("create_kernel", W(module), W(desc->pKernelName), W(kernel));
}

ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
  REQUIRE(y == 1 && z == 1);
  return ASK("set_threads", W(kernel), x);
}

ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t kernel, ze_kernel_indirect_access_flags_t flags) {
  REQUIRE(flags == (ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST | ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE |
                    ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED));
  return ASK("allow_addresses", W(kernel));
}

ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t kernel, uint32_t number, size_t bytes, const void *value) {
  REQUIRE(bytes == 8);
  return ASK("set_argument", W(kernel), number, *(const uint64_t *)value);
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                            const ze_group_count_t *grid, ze_event_handle_t signal, uint32_t count,
                                            ze_event_handle_t *awaited) {
  return ASK("launch", W(kernel), grid->groupCountX, grid->groupCountY, grid->groupCountZ);
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to, const void *from, size_t bytes,
                                          ze_event_handle_t signal, uint32_t count, ze_event_handle_t *awaited) {
  return memcpy(to, from, bytes), ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t bytes,
                             size_t align, ze_device_handle_t device, void **address) {
  REQUIRE(IS(desc, DEVICE_MEM_ALLOC_DESC));
  return ASK("allocate", bytes, W(address));
}

ze_result_t zeMemAllocShared(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                             const ze_host_mem_alloc_desc_t *host, size_t bytes, size_t align,
                             ze_device_handle_t device, void **address) {
  REQUIRE(IS(host, HOST_MEM_ALLOC_DESC));
  return zeMemAllocDevice(context, desc, bytes, align, device, address);
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) { return ASK("free", W(address)); }
