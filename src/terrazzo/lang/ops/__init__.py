"""What a kernel calls: loads and stores, maths, reductions, matrix products, barriers and pipelines."""
