"""Times the first call of a shape: in a process with empty caches, and then in a second process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from typing import Any

import jax

from jaxattn.tools.bench import listed
from jaxattn.tools.bench.report import Row

CASE = "llama3-8b"


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        command = [sys.executable, "-m", __name__]
        return [
            {"process": name, **json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])}
            for name in ("first", "second")
        ]


def _first_call() -> Row:
    import triton

    [call] = (replace(case.call, grad=True) for case in listed.cases("attention") if case.name == CASE)
    x = jax.block_until_ready(call.draw())
    compiled = []

    def listen(*, cache_hit: bool, **_: Any) -> None:
        compiled.append(not cache_hit)

    triton.knobs.compilation.listener = listen
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(call.run)(x))
    return {"shape": CASE, "seconds": time.perf_counter() - start, "kernels_compiled": sum(compiled)}


if __name__ == "__main__":
    print(json.dumps(_first_call()))
