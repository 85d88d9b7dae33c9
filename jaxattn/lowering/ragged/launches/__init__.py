"""The launches of the ragged kernels. These modules import Triton."""
