"""The commands that look at kernels chip by chip: `inspect`, `precompile` and `doctor`."""
