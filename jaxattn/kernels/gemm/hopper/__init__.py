"""The product on sm90. Programs are persistent: one warp feeds the copy engine, and two warpgroups multiply.

A tile's rows are *bands* of 64, and each warpgroup takes one. A ragged product may have a third, which they share.

Gluon's shapes are powers of two, so a tile's columns are a tuple of *parts*: 192 are 128 and 64. In a gated product the
parts come twice, once from each half of the weights.
"""
