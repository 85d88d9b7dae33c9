"""The `write_pages` primitive."""
