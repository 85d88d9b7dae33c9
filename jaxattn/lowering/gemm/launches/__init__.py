"""The launches of the GEMM kernels. These modules import Triton."""
