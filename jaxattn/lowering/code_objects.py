"""Hands an AMD code object to jaxlib's ROCm launcher.

That launcher starts 64 threads for each warp, whatever the chip's wave size. It takes the code object as a path, which
becomes part of the program and so of its key in JAX's persistent cache; and it deletes the file once it has read it.
"""

import atexit
import fcntl
import functools
import hashlib
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path

from jaxattn.configs.architectures import Architecture
from jaxattn.lowering.binaries import Binary

LAUNCHER_WAVE = 64
MAX_THREADS = 2**32 - 1
"""HIP measures a grid in threads, with 32 bits."""
DESCRIPTOR = 942
"""Above those that a process is likely to hold, and below the usual limit of 1,024."""

_LOCK = threading.Lock()
_written: set[Path] = set()


def declared(code: bytes, field: str) -> int:
    """A number under 65,536 from the code object's own metadata, which is MessagePack."""
    found = re.search(re.escape(f".{field}".encode()) + rb"(?:([\x00-\x7f])|\xcc(.)|\xcd(..))", code, re.DOTALL)
    if not found:
        raise ValueError(f"the code object does not declare its {field}")
    return int.from_bytes(b"".join(found.groups(b"")))


def launcher_warps(binary: Binary, programs: int, arch: Architecture) -> int:
    """What to tell the launcher. With too few or too many threads a kernel would run, and give wrong numbers."""
    warps = binary.warps * arch.wave_size // LAUNCHER_WAVE
    if not warps:
        raise ValueError(f"config: {binary.name} needs at least 2 warps on {arch.name}, got {binary.warps}")
    threads, wave = declared(binary.code, "max_flat_workgroup_size"), declared(binary.code, "wavefront_size")
    if (threads, wave) != (warps * LAUNCHER_WAVE, arch.wave_size):
        raise RuntimeError(
            f"{binary.name} was compiled for {threads} threads in waves of {wave}, and on {arch.name} it would be "
            f"launched with {warps * LAUNCHER_WAVE} in waves of {arch.wave_size}"
        )
    if programs * threads > MAX_THREADS:
        raise ValueError(
            f"this call needs {programs} programs of {binary.name}, and a grid on ROCm holds {MAX_THREADS // threads}"
        )
    return warps


def staged(code: bytes) -> str:
    """A path that is the same in every process, and that in each one leads to a copy of its own.

    A program is always lowered before the persistent cache is asked for it, so a cached one finds its file. The name
    is a hash of the contents, so it finds no other.
    """
    with _LOCK:
        path = _folder() / f"{hashlib.sha256(code).hexdigest()}.hsaco"
        # The launcher remembers a path that it has read, so a file need only be there once.
        if path not in _written:
            path.write_bytes(code)
            _written.add(path)
    return str(path)


@functools.cache
def _folder() -> Path:
    """Private to this process, and named through a file descriptor that has the same number in all of them.

    Where that number is taken or there is no /proc, the path differs, and the persistent cache just misses.
    """
    folder = tempfile.mkdtemp(prefix="jaxattn-")
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        alias = Path(f"/proc/self/fd/{fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, DESCRIPTOR)}")
        return alias if alias.samefile(folder) else Path(folder)
    except OSError:
        return Path(folder)
    finally:
        os.close(opened)
