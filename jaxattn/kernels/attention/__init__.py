"""Attention kernels.

`portable` runs everywhere and `hopper` on sm90. They have their own main loops, and share what defines the result:
which blocks a tile visits (`tiles`), what it sees there (`scores`), and the softmax (`softmax`).

A program *owns* a tile of queries and walks blocks of keys, or, if it is *key-major*, owns keys and walks queries.
"""
