"""The GEMM's CPU schedules: GEMVs for small M, and a cache-blocked GEMM for large M."""
