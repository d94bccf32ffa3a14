/* SYCL's C++ interface, seen from C, so that neither the runtime nor a bundle needs a C++ compiler or oneAPI.

   These are the functions that SYCL's headers call in libsycl.so.9 (oneAPI 2026), whose number fixes their ABI. A class
   that is passed by value goes by address, and one that is returned comes through a first parameter. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SYCL_LIBRARY "libsycl.so.9"

/* A queue, a context, an event, a kernel or a bundle of kernels: each is one std::shared_ptr. */
typedef struct {
  void *object;
  struct counts {
    void (**methods)(struct counts *);
    int owners, watchers;
  } *counts;
} sycl_handle;
typedef void *sycl_device; /* which owns nothing */

typedef struct { const void *begin, *end, *capacity; } std_vector;
#define VECTOR_OF(first, count) (&(std_vector){first, (first) + (count), (first) + (count)})
typedef struct { const char *text; size_t length; } sycl_text;

typedef struct std_function {
  struct { void (*run)(void *), *data; } captured;
  bool (*manage)(struct std_function *to, const struct std_function *from, int operation);
  void (*invoke)(const struct std_function *);
} std_function;

typedef struct { const void *data; void (*fill)(const void *data, void *handler); } sycl_command_group;
typedef struct { const size_t *threads, *workgroup, *offset; size_t axes; } sycl_range; /* the last axis is the first */
typedef struct { uint64_t flags; std_vector others; } sycl_properties;
typedef struct { const char *file, *function; uint32_t line, column; } sycl_location;

enum { STD_CLONE = 2, SYCL_IN_ORDER = 1 << 3, SYCL_SPIRV = 1, SYCL_PLAIN_ARGUMENT = 1, SYCL_PROFILING_TAG = 25 };
enum { SYCL_COMPLETE = 0, SYCL_FAILED = 4, SYCL_HAS_PROFILING_TAGS = 66 };

#define IN_SYCL(name) "_ZN4sycl3_V1" name
#define IN_CONST_SYCL(name) "_ZNK4sycl3_V1" name
#define EXPERIMENTAL(name) IN_SYCL("3ext6oneapi12experimental6detail" name)
#define SUBMISSION(name) \
  IN_CONST_SYCL("5queue" name "ERKNS0_6detail19type_erased_cgfo_tyERKNS2_3_V114SubmissionInfoERKNS2_13code_locationEb")
#define DEVICE_INFO(name, n) \
  IN_CONST_SYCL("6device13get_info_implINS0_" name "EEENS0_6detail11ABINeutralTINS" n \
                "_19is_device_info_descIT_E11return_typeEE4typeEv")
#define OF_EVENTS "ERKSt6vectorINS0_5eventESaIS3_EE"
#define ON_DEVICE "EmmRKNS0_6deviceERKNS0_7contextERKNS0_6detail13code_locationE"

/* Each row is a result, a name of ours, the parameters and the symbol. `H`, `D` and `L` only keep it short. */
#define H sycl_handle *
#define D sycl_device *
#define L const sycl_location *
#define SYCL_CALLS(CALL)                                                                                               \
  CALL(void, context_of, (H result, H queue), IN_CONST_SYCL("5queue11get_contextEv"))                                  \
  CALL(void, device_of, (D result, H queue), IN_CONST_SYCL("5queue10get_deviceEv"))                                    \
  CALL(bool, is_in_order, (H queue), IN_CONST_SYCL("5queue11is_in_orderEv"))                                           \
  CALL(int, is_recording, (H queue), IN_CONST_SYCL("5queue20ext_oneapi_get_stateEv"))                                  \
  CALL(void, new_queue, (H result, H context, D device, const sycl_properties *),                                      \
       IN_SYCL("5queueC1ERKNS0_7contextERKNS0_6deviceERKNS0_13property_listE"))                                        \
  CALL(void, wait, (H queue, L), IN_SYCL("5queue10wait_proxyERKNS0_6detail13code_locationE"))                          \
  CALL(void, submit, (H queue, const sycl_command_group *, const int *mode, L, bool is_top_level),                     \
       SUBMISSION("25submit_without_event_impl"))                                                                      \
  CALL(void, submit_with_event, (H result, H queue, const sycl_command_group *, const int *mode, L, bool),             \
       SUBMISSION("22submit_with_event_impl"))                                                                         \
  CALL(void, mark, (H result, H queue, L), IN_SYCL("5queue25ext_oneapi_submit_barrierERKNS0_6detail13code_locationE")) \
  CALL(void, follow, (void *handler, const std_vector *events), IN_SYCL("7handler10depends_on" OF_EVENTS))             \
  CALL(void, await, (void *handler, const std_vector *events), IN_SYCL("7handler18ext_oneapi_barrier" OF_EVENTS))      \
  CALL(void, copy, (void *handler, void *to, const void *from, size_t), IN_SYCL("7handler6memcpyEPvPKvm"))             \
  CALL(void *, keep_argument, (void *handler, const void *, size_t), IN_SYCL("7handler11storeRawArgEPKvm"))            \
  CALL(void, add_argument, (void *handler, int kind, void *kept, int bytes, int number),                               \
       IN_SYCL("7handler6addArgENS0_6detail19kernel_param_kind_tEPvii"))                                               \
  CALL(void, take_kernel, (void *handler, H kernel), IN_SYCL("7handler19setDeviceKernelInfoEONS0_6kernelE"))           \
  CALL(void, set_range, (void *handler, sycl_range, bool counts_workgroups),                                           \
       IN_SYCL("7handler20setNDRangeDescriptorENS0_6detail16nd_range_view_v113nd_range_viewEb"))                       \
  CALL(void, end_arguments, (void *handler), IN_SYCL("7handler18extractArgsAndReqsEv"))                                \
  CALL(void, set_kind, (void *handler, unsigned), IN_SYCL("7handler7setTypeENS0_6detail6CGTypeE"))                     \
  CALL(void, set_host_task, (void *handler, std_function *), IN_SYCL("7handler11SetHostTaskESt8functionIFvvEE"))       \
  CALL(int, status, (H event),                                                                                         \
       IN_CONST_SYCL("5event8get_infoINS0_4info5event24command_execution_statusEEENS0_6detail"                         \
                     "18is_event_info_descIT_E11return_typeEv"))                                                       \
  CALL(uint64_t, end_time, (H event),                                                                                  \
       IN_CONST_SYCL("5event18get_profiling_infoINS0_4info15event_profiling11command_endEEENS0_6detail"                \
                     "28is_event_profiling_info_descIT_E11return_typeEv"))                                             \
  CALL(void, take_source, (H result, H context, int language, const std_vector *bytes, std_vector *includes),          \
       EXPERIMENTAL("30make_kernel_bundle_from_sourceERKNS0_7contextENS3_15source_languageERKSt6vectorISt4byte"        \
                    "SaISA_EES9_ISt4pairINS0_6detail11string_viewESH_ESaISI_EE"))                                      \
  CALL(void, build, (H result, H source, const std_vector *devices, const std_vector *options, void *log,              \
                     const std_vector *names),                                                                         \
       EXPERIMENTAL("17build_from_sourceERNS0_13kernel_bundleILNS0_12bundle_stateE3EEERKSt6vectorINS0_6device"         \
                    "ESaISA_EERKS9_INS0_6detail11string_viewESaISG_EEPNSF_6stringESK_"))                               \
  CALL(void, find_kernel, (H result, H bundle, sycl_text),                                                             \
       IN_SYCL("6detail19kernel_bundle_plain21ext_oneapi_get_kernelENS1_11string_viewE"))                              \
  CALL(void *, allocate, (size_t align, size_t, D device, H context, L), IN_SYCL("20aligned_alloc_device" ON_DEVICE))  \
  CALL(void *, allocate_shared, (size_t, size_t, D, H, L), IN_SYCL("20aligned_alloc_shared" ON_DEVICE))                \
  CALL(void *, allocate_pinned, (size_t align, size_t, H context, L),                                                  \
       IN_SYCL("18aligned_alloc_hostEmmRKNS0_7contextERKNS0_6detail13code_locationE"))                                 \
  CALL(void, free, (void *, H context, L), IN_SYCL("4freeEPvRKNS0_7contextERKNS0_6detail13code_locationE"))            \
  CALL(bool, has, (D device, int aspect), IN_CONST_SYCL("6device3hasENS0_6aspectE"))                                   \
  CALL(void, name, (char **result, D device), DEVICE_INFO("4info6device4name", "6"))                                   \
  CALL(void, sub_group_sizes, (std_vector *result, D device), DEVICE_INFO("4info6device15sub_group_sizes", "6"))       \
  CALL(uint32_t, vector_engines, (D device), DEVICE_INFO("4info6device17max_compute_units", "6"))                      \
  CALL(uint64_t, free_bytes, (D device), DEVICE_INFO("3ext5intel4info6device11free_memory", "8"))                      \
  CALL(void *, begin_catch, (void *exception), "__cxa_begin_catch")                                                    \
  CALL(void, end_catch, (void), "__cxa_end_catch")                                                                     \
  CALL(void *, thrown_type, (void), "__cxa_current_exception_type")                                                    \
  CALL(void, std_exception, (void), "_ZTISt9exception") /* not a function, but that class's type_info */               \
  CALL(bool, catches, (void *type, void *thrown_type, void **object, unsigned depth),                                  \
       "_ZNK10__cxxabiv117__class_type_info10__do_catchEPKSt9type_infoPPvj")

#define DECLARE_SYCL(result, member, parameters, symbol) result (*member) parameters;
typedef struct { SYCL_CALLS(DECLARE_SYCL) } sycl_functions;
#undef H
#undef D
#undef L
