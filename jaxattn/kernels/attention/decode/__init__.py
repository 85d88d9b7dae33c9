"""Attention for few queries against a cache: contiguous, paged or latent, plain or FP8.

A tile's rows are the query heads of one KV head, for one or more tokens. The key blocks of all tiles are laid end to
end and cut into equal *shares*, so programs have equal work however ragged the batch is. A share has one program for
each *lane*: a KV head, or as many of its query heads as fit a tile. A tile that lies in several shares leaves a *part*
in each, to be merged. Each tile may also be cut by itself, which starts sooner and does not depend on the other tiles.
"""
