"""The product on sm90. Programs are persistent: one warp feeds the copy engine, and two warpgroups multiply.

A tile's rows are *bands* of 64. In the cooperative schedule each warpgroup takes one band of every tile. In the
ping-pong schedule each takes all of every other tile, so that one's epilogue runs under the other's main loop.

Gluon's shapes are powers of two, so a tile's columns are a tuple of *parts*: 192 are 128 and 64. In a gated product the
parts come twice, once from each half of the weights.
"""
