from terrazzo.ops.gemm.cpu.grouped import grouped_gemm  # TEMPORARY

multiply = grouped_gemm  # TEMPORARY
