"""The tuner. `jobs` and `shapes` say what to tune, `tuner` directs the work, and `worker` does it."""
