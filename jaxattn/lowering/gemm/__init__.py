"""The GEMM primitive."""
