from terrazzo.ops.gemm.gpu.kernel import batched_gemm, grouped_gemm  # TEMPORARY

multiply_batches, multiply_groups = batched_gemm, grouped_gemm  # TEMPORARY
