"""The primitive that quantises a matrix for products along both of its axes, as FP8 training needs."""
