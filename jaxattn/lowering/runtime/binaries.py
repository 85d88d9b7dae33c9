"""A compiled kernel with all that launching it takes, and the folder in which `jaxattn precompile` keeps them."""

import functools
import json
import os
import uuid
import warnings
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxattn.lowering.runtime.records import Launch


@dataclass(frozen=True)
class Binary:
    name: str
    code: bytes
    """A cubin, or an AMD code object."""
    threads: int
    wave_size: int
    ctas: int
    shared_memory: int
    scratch: int
    scratch_alignment: int
    descriptors: list[dict[str, Any]] | None

    @property
    def record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "code"}


def path_in(folder: Path, launch: Launch, key: str) -> Path:
    """`key` covers the kernel's source, its arguments' types, its options, the target and the toolchain."""
    return folder / launch.arch.name / f"{launch.name}-{key[:40]}.zip"


def save(binary: Binary, path: Path) -> None:
    """A reader sees all of the file or none of it, however many writers there are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("launch.json", json.dumps(binary.record))
            archive.writestr("code", binary.code)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Binary | None:
    """None if there is no such file. The archive's checksums catch a damaged one."""
    try:
        with zipfile.ZipFile(path) as archive:
            return Binary(code=archive.read("code"), **json.loads(archive.read("launch.json")))
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise ValueError(f"the kernel {path} is damaged: {error}. Delete it, or run jaxattn precompile again") from None


def precompiled(launch: Launch, key: str) -> Binary | None:
    """From `JAXATTN_KERNEL_DIR`, which is only ever read."""
    if not (name := os.environ.get("JAXATTN_KERNEL_DIR")):
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise ValueError(f"JAXATTN_KERNEL_DIR must be a folder that jaxattn precompile has filled, got {name!r}")
    binary = load(path_in(folder, launch, key))
    if binary is None:
        _warn_of_miss(folder, launch.name, launch.arch.name)
    return binary


@functools.cache
def _warn_of_miss(folder: Path, kernel: str, arch: str) -> None:
    warnings.warn(
        f"JAXATTN_KERNEL_DIR: {folder} has no {kernel} for this call on {arch}, so it is compiled now. The folder was "
        "filled for other shapes, or by another release of jaxattn or Triton",
        stacklevel=1,
    )
