"""Matrix products. `tiles` and `epilogue` say what a tile is and how it ends; each kernel has its own main loop."""
