// Kernels that need only the CUDA runtime's headers.

struct Polynomial {
    char degree;
    double terms[5];
    short sign;
};

__constant__ float weights[3] = {0.25f, -1.5f, 2.0f};
__device__ int primes[6] = {2, 3, 5, 7, 11, 13};
__device__ int *larger_primes = primes + 2;

__device__ __noinline__ double evaluate(Polynomial p, double x) {
    double total = 0;
    for (int at = p.degree; at >= 0; --at) total = total * x + p.terms[at];
    return p.sign * total;
}

__device__ __noinline__ float blend(const float *three) {
    return three[0] * weights[0] + three[1] * weights[1] + three[2] * weights[2];
}

// Calls, structs by value, initialised variables, and one pointer that reaches three state spaces.
extern "C" __global__ void calls(Polynomial p, const float *x, double *out) {
    __shared__ float staged[66];
    float own[3];
    int t = threadIdx.x;
    for (int at = t; at < 66; at += 64) staged[at] = x[at];
    for (int at = 0; at < 3; ++at) own[at] = x[t + at];
    __syncthreads();
    float blended = blend(t % 3 == 0 ? x + t : t % 3 == 1 ? staged + t : own);
    out[t] = (t & 1 ? evaluate(p, blended) : evaluate(p, -blended) + 1) * larger_primes[t % 4];
}

extern "C" __global__ void mathematics(const double *x, double *out) {
    double d = x[threadIdx.x];
    float f = d;
    double results[] = {sin(d * 1e9), exp(d), log(fabs(d)), erf(d), atan(d), pow(fabs(d), d), round(d), cbrt(d),
                        cosf(f * 0x1p30f), expf(f), logf(fabsf(f)), tanhf(f), fmodf(f, 0.75f), 1 / f};
    for (int at = 0; at < 14; ++at) out[at * blockDim.x + threadIdx.x] = results[at];
}

// Each CTA sums its part, and the last one to finish sums the parts.
extern "C" __global__ void sum(const float *x, float *parts, unsigned *finished, float *out) {
    __shared__ float warps[4];
    float total = x[blockIdx.x * 128 + threadIdx.x];
    for (int distance = 16; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        parts[blockIdx.x] = warps[0] + warps[1] + warps[2] + warps[3];
        __threadfence();
        is_last = atomicInc(finished, gridDim.x) == gridDim.x - 1;
        __threadfence();
    }
    if (__syncthreads_or(is_last) && threadIdx.x < gridDim.x) atomicAdd(out, parts[threadIdx.x]);
}
