"""The sm90 product for few rows or quantised weights. It works out the transpose, `b.T @ a.T`.

Only the first operand of an MMA may come from registers, where weights are widened, and only the second may be as
narrow as 8. A thread block takes one tile, and its warps have no roles: several blocks share an SM, and fill each
other's waits. Those that split a tile's K are a cluster, so that a product is always one launch.
"""
