/* Runs programs whose kernels go to a GPU, and reads the error records that those kernels leave.

   Such a program's host code reads no tensor, so what it does depends on its slots alone. It therefore runs twice.
   `tzrt_gpu_plan` is a dry run, which finds the kernels and the workspace that the call needs. Once the caller has
   provided both, `tzrt_gpu_run` issues all the launches, with no callback between them. */
#pragma once

#include "drivers.h"

enum { MAX_SLOTS = 512 }; /* every driver takes 4 KiB of parameters */

/* Built bundles hold these two structures, so their layouts are part of calling convention 1.
   In `text`, a byte 1 and the two after it stand for the next value: its kind ('f', 'i' or other) and its bytes. */
typedef struct {
  int64_t status;
  const char *text;
} failure_site;

typedef struct {
  const char *symbol;
  int32_t parameters, tensor_maps; /* the last parameters are so many tensor_map_slots */
  int64_t threads, cluster[3], dynamic_shared_bytes, failure_count;
  const failure_site *failures;
} kernel_outline;

/* A tensor, from its innermost axis, and the box that one copy moves. Strides and the swizzle are in bytes. */
typedef struct {
  uint64_t address, itemsize, rank, swizzle, columns, rows, sizes[5], strides[4], spare;
} tensor_map_slots;

/* The caller fills in the first two fields, zeroes the rest, and never frees a kernel that it has loaded. */
typedef struct gpu_kernel {
  const char *name;
  kernel_outline outline;
  void *function;
  void *print_log; /* pinned memory, which the caller sets for a kernel that prints */
  void *record_on_gpu;
  volatile uint64_t *record; /* in host memory, so that looking costs no synchronisation */
  struct gpu_kernel *next;
} gpu_kernel;

typedef struct {
  tzrt_program main;
  gpu *unit;
  gpu_kernel *kernels;
} gpu_program;

/* Gives the bytes of workspace that a call needs, or else the complement of the number of a kernel to load first.
   If the program fails, `tzrt_gpu_run` will fail at the same point and say why. */
TZRT_API int64_t tzrt_gpu_plan(const gpu_program *, const uint64_t *slots);
/* `image` is a cubin, a code object or SPIR-V. The caller never frees it, since a driver may load it lazily. */
TZRT_API int32_t tzrt_gpu_load(gpu *, gpu_kernel *, const void *image, size_t bytes);
/* In sycl.c. Gives the driver's result. */
int load_spirv(const kernel_outline *, const void *image, size_t bytes, void **function);
/* Queues a call's launches on the stream. `workspace` is aligned to 256 bytes. */
TZRT_API int32_t tzrt_gpu_run(const gpu_program *, const uint64_t *slots, void *stream, void *workspace, bool prints);
/* The fast path: all of a call, in one step. It gives NEEDS_CALLER, and launches nothing, if there is a failure to
   report, a misaligned tensor, a kernel to load, or too little workspace. */
enum { NEEDS_CALLER = -1 };
typedef struct {
  void *stream, *workspace; /* with no workspace, any that is needed comes from the driver's pool */
  int64_t workspace_bytes, slot_count;
  uint64_t slots[]; /* and then, for each, the bits that should be zero in it */
} repeated_call;
TZRT_API int32_t tzrt_gpu_repeat(const gpu_program *, const repeated_call *);
/* As `tzrt_gpu_run`, with this much workspace from the driver's pool. */
int run_with_pool(const gpu_program *, const uint64_t *slots, void *stream, int64_t bytes, bool prints);
/* The first of the GPU's kernels whose error record is not empty, or null. */
TZRT_API gpu_kernel *tzrt_gpu_failed_kernel(gpu *);
/* Fails as the kernel did, and empties its record. Wait for the GPU first: the values land after the first word. */
TZRT_API int32_t tzrt_take_failure(gpu_kernel *);
