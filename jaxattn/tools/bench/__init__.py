"""`jaxattn bench`: one module per op, and the timing and reporting that they share."""
