"""The primitives that read and write a KV cache, and the launches of the decode kernel."""
