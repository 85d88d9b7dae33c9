"""Imports what needs Triton. That happens late, since `import jaxattn` and plain JAX do without it."""

import functools
import importlib
import threading
from types import ModuleType

TRITON_LOCK = threading.RLock()
"""Held while Triton is imported, while it compiles, and while the interpreter has `triton.language` patched.

Triton's modules import each other in circles. Two threads that enter those at different places see half-made modules.
"""


@functools.cache
def late(module: str) -> ModuleType:
    with TRITON_LOCK:
        return importlib.import_module(module)
