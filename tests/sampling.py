"""The sample of compilations that CI takes. It follows from a seed: SEED, or git's hash of the package's source."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

WHOLE = os.environ.get("SWEEP") == "all"


@functools.cache
def seed():
    if given := os.environ.get("SEED"):
        return given
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD:jaxattn"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout[:8] or "0"


def sample(items, count, name):
    """An item's chance depends only on its `name`, so every environment and worker draws the same ones."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed()} {name(item)}".encode()).digest())[:count]
