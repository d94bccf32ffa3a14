/* An FP8 linear layer from C, or C++, with no Python in the process.

   terrazzo build --ops linear -o bundle
   B=$PWD/bundle/build/torch-universal L=lib/linux-x86_64
   cc examples/13_bundle.c -I$B/include -L$B/$L -Wl,-rpath,$B/$L -lterrazzo_ops && ./a.out */
#include <stdio.h>

#include "terrazzo_ops.h"

enum { M = 2, N = 3, K = 256, E4M3_ONE = 0x38, E4M3_MINUS_TWO = 0xC0 };

int main(void) {
  static float x[M][K], y[M][N], scales[K / 128] = {0.5f, 4.0f};
  static uint8_t codes[N][K];
  float expected = 0;
  for (int k = 0; k < K; k++) {
    x[1][k] = (float)(k % 7 - 2);
    codes[2][k] = k % 3 ? E4M3_ONE : E4M3_MINUS_TWO;
    expected += x[1][k] * (k % 3 ? 1 : -2) * scales[k / 128];
  }

  terrazzo_tensor input = {x, "float32", 2, {M, K}, {K, 1}};
  terrazzo_tensor weight = {codes, "float8_e4m3fn", 2, {N, K}, {K, 1}};
  terrazzo_tensor scale = {scales, "float32", 2, {1, K / 128}, {K / 128, 1}};
  terrazzo_tensor out = {y, "float32", 2, {M, N}, {N, 1}};
  /* The header lists each kernel's variants. What a variant does not name is null. */
  if (terrazzo_ops_run_linear(NULL, &input, NULL, &weight, &scale, N, K, NULL, &out, NULL,
                              "fp8-block128", NULL, "False", NULL, NULL, NULL)) {
    fprintf(stderr, "%s\n", terrazzo_ops_error());
    return 1;
  }
  printf("%g, expected %g, on %s\n", y[1][2], expected, terrazzo_ops_target(NULL));
  return y[1][2] != expected;
}
