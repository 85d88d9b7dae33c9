"""The product in plain Triton, for any chip, shape, layout and mix of plain and FP8 operands."""
