/* A C caller of a bundle, as a user of the first release would have written it. It prints the layout of the
   header's types, and then a kernel's result. */
#include <stddef.h>
#include <stdio.h>

#include "kept.h"

#define SHOW(value) printf(#value " %d\n", (int)(value))
#define FIELD(type, name) SHOW(offsetof(type, name)), SHOW(sizeof(((type *)0)->name))

/* With -Werror, each initialiser holds a prototype. */
int (*call)(const char *, const terrazzo_device *, const terrazzo_argument *, int) = kept_call;
const char *(*error)(void) = kept_error;
const char *(*target)(const terrazzo_device *) = kept_target;
int (*set_num_threads)(int) = kept_set_num_threads;
int (*synchronize)(const terrazzo_device *) = kept_synchronize;
int (*run)(const terrazzo_device *, int64_t, const terrazzo_tensor *, const terrazzo_tensor *, double, int64_t, int,
           const terrazzo_tensor *, const char *) = kept_run_affine_rows;

int main(void) {
  SHOW(TERRAZZO_MAX_AXES);
  SHOW(TERRAZZO_OK), SHOW(TERRAZZO_BAD_VALUE), SHOW(TERRAZZO_OUT_OF_BOUNDS), SHOW(TERRAZZO_DIVISION_BY_ZERO);
  SHOW(TERRAZZO_FAILED_ASSERTION), SHOW(TERRAZZO_OUT_OF_MEMORY), SHOW(TERRAZZO_CANNOT_RUN);
  SHOW(TERRAZZO_CPU), SHOW(TERRAZZO_CUDA), SHOW(TERRAZZO_ROCM);
  SHOW(TERRAZZO_TENSOR), SHOW(TERRAZZO_INT), SHOW(TERRAZZO_FLOAT), SHOW(TERRAZZO_BOOL), SHOW(TERRAZZO_CONSTANT);
  SHOW(sizeof(terrazzo_status)), SHOW(sizeof(terrazzo_backend)), SHOW(sizeof(terrazzo_kind));
  SHOW(sizeof(terrazzo_tensor)), SHOW(sizeof(terrazzo_device)), SHOW(sizeof(terrazzo_argument));
  FIELD(terrazzo_tensor, data), FIELD(terrazzo_tensor, dtype), FIELD(terrazzo_tensor, ndim);
  FIELD(terrazzo_tensor, shape), FIELD(terrazzo_tensor, strides);
  FIELD(terrazzo_device, backend), FIELD(terrazzo_device, ordinal), FIELD(terrazzo_device, stream);
  FIELD(terrazzo_device, allocate), FIELD(terrazzo_device, user);
  FIELD(terrazzo_argument, name), FIELD(terrazzo_argument, kind), FIELD(terrazzo_argument, pointer);
  FIELD(terrazzo_argument, integer), FIELD(terrazzo_argument, real);

  float x[2][2] = {{1, -2}, {3, -4}}, y[2][2];
  terrazzo_tensor input = {x, "float32", 2, {2, 2}, {2, 1}}, out = {y, "float32", 2, {2, 2}, {2, 1}};
  SHOW(set_num_threads(2));
  SHOW(run(NULL, 2, &input, NULL, 0.5, 10, 1, &out, "an unbuilt variant"));
  if (!*error() || !target(NULL) || run(NULL, 2, &input, NULL, 0.5, 10, 1, &out, "4")) return 1;
  printf("%g %g %g %g\n", y[0][0], y[0][1], y[1][0], y[1][1]);
  return 0;
}
