// What the kernels need of the device.
#pragma once

#include "runtime.h"
#include "tensorflow/c/tf_status.h"

#define DEVICE_TYPE "TERRAZZO"
#define EXPORTED __attribute__((visibility("default")))

// A turn on the compute stream. It ends when all that was queued in it has run, and reports what failed.
void begin_turn(void);
void queue_program(tzrt_program program, const uint64_t *slots, size_t count, TF_Status *status);
void queue_zeros(void *to, size_t bytes, TF_Status *status);
void end_turn(TF_Status *status);
