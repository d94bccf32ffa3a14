// Kernels that need the headers of nvidia-cuda-cccl.
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda_bf16.h>
#include <mma.h>

using namespace nvcuda;

extern "C" __global__ void sort_and_scan(float *keys, long long *sums) {
    using Sort = cub::BlockRadixSort<float, 64, 4>;
    using Scan = cub::BlockScan<long long, 64>;
    __shared__ Sort::TempStorage sorting;
    __shared__ Scan::TempStorage scanning;
    float own[4];
    for (int at = 0; at < 4; ++at) own[at] = keys[4 * threadIdx.x + at];
    Sort(sorting).Sort(own);
    for (int at = 0; at < 4; ++at) keys[4 * threadIdx.x + at] = own[at];
    long long value = sums[threadIdx.x];
    Scan(scanning).InclusiveSum(value, value);
    sums[threadIdx.x] = value;
}

// Adds a times b to c. All are 32 x 32, and a and c are row-major.
template <int M, int N, int K, class Element, class Layout, class Stored, class Sum>
__device__ void gemm(const Stored *a, const Stored *b, Sum *c) {
    int m = blockIdx.x * M, n = blockIdx.y * N;
    wmma::fragment<wmma::matrix_a, M, N, K, Element, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, M, N, K, Element, Layout> right;
    wmma::fragment<wmma::accumulator, M, N, K, Sum> total;
    wmma::load_matrix_sync(total, c + m * 32 + n, 32, wmma::mem_row_major);
    for (int k = 0; k < 32; k += K) {
        wmma::load_matrix_sync(left, a + m * 32 + k, 32);
        wmma::load_matrix_sync(right, b + (cuda::std::is_same_v<Layout, wmma::row_major> ? k * 32 + n : n * 32 + k), 32);
        wmma::mma_sync(total, left, right, total);
    }
    wmma::store_matrix_sync(c + m * 32 + n, total, 32, wmma::mem_row_major);
}

extern "C" __global__ void f16(half *a, half *b, half *c) { gemm<16, 16, 16, half, wmma::col_major>(a, b, c); }
extern "C" __global__ void bf16(nv_bfloat16 *a, nv_bfloat16 *b, float *c) {
    gemm<32, 8, 16, nv_bfloat16, wmma::row_major>(a, b, c);
}
extern "C" __global__ void tf32(float *a, float *b, float *c) {
    gemm<16, 16, 8, wmma::precision::tf32, wmma::col_major>(a, b, c);
}
extern "C" __global__ void s8(signed char *a, signed char *b, int *c) {
    gemm<16, 16, 16, signed char, wmma::row_major>(a, b, c);
}
