"""What JAX's ROCm plugin needs, and what the ROCm runtime says of itself and its card. Nothing here starts JAX."""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator
from ctypes.util import find_library
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from jaxattn.configs.architectures import Architecture

KERNEL_DRIVER = Path("/dev/kfd")
_ATTRIBUTES = {"wave_size": 87, "shared_memory": 74, "chiplets": 10018}
"""For each field of `Architecture`, its `hipDeviceAttribute_t`."""


class Plugin(NamedTuple):
    release: tuple[int, ...]
    """The ROCm that it was built for: major and minor."""
    libraries: dict[str, str | None]
    """The path of each that it links to, or None if the loader cannot find it."""

    @property
    def needs(self) -> str:
        major, minor = self.release
        return f"JAX's plugin needs ROCm {major}.{minor}, or a later {major}.x"

    def hip(self) -> ctypes.CDLL:
        return ctypes.CDLL(next(path for name, path in self.libraries.items() if name.startswith("libamdhip64")))


def plugin() -> Plugin | None:
    for package in metadata.distributions():
        if found := re.fullmatch(r"jax.rocm(\d+).pjrt", package.name):
            library = package.locate_file(f"jax_plugins/xla_rocm{found[1]}/xla_rocm_plugin.so")
            listing = subprocess.run(["ldd", str(library)], capture_output=True, text=True, check=False).stdout
            paths = re.findall(r"^\s+(\S+) => (?:not found|(.+) \(0x)", listing, re.MULTILINE)
            release = re.findall(r"ROCm:(\d+)\.(\d+)", package.metadata["Summary"]) or [(found[1], 0)]
            return Plugin(tuple(map(int, release[0])), {name: path or None for name, path in paths})
    return None


def install_faults() -> Iterator[str]:
    """What may keep the plugin from a card. It loads the HIP runtime, so this process should not start JAX after it."""
    if (installed := plugin()) is None:
        return
    if KERNEL_DRIVER.exists() and not os.access(KERNEL_DRIVER, os.R_OK | os.W_OK):
        yield f"this user may not open {KERNEL_DRIVER}: join the group that owns it, usually render"
    missing = [name for name, path in installed.libraries.items() if path is None]
    if missing:
        yield f"{installed.needs}, and these libraries are missing: {', '.join(missing)}"
    if any(name.startswith("libamdhip64") for name in missing):
        if other := find_library("amdhip64"):
            yield f"the HIP runtime that is installed, {other}, is of another release"
        return
    version = ctypes.c_int()
    if installed.hip().hipRuntimeGetVersion(ctypes.byref(version)) == 0:
        major, minor = divmod(version.value // 100_000, 100)
        if major != installed.release[0] or minor < installed.release[1]:
            yield f"{installed.needs}, and the HIP runtime that it finds is {major}.{minor}"


def disagreements(arch: Architecture, device: int) -> Iterator[str]:
    """Between our record of a chip and the runtime's. A fact that the runtime does not report is passed over."""
    if (installed := plugin()) is None:
        return
    for name, attribute in _ATTRIBUTES.items():
        reported, ours = ctypes.c_int(), getattr(arch, name)
        installed.hip().hipDeviceGetAttribute(ctypes.byref(reported), attribute, device)
        if reported.value not in (0, ours):
            yield f"{name} is {reported.value} by the runtime, and jaxattn assumes {ours}"
