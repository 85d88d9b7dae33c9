"""Matrix products. A kernel is a scheduler, an operand loader and an epilogue round its family's main loop.

`scheduler` and `epilogue` serve both families. `portable` and `hopper` each have a loader and a main loop.
"""
