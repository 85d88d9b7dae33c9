"""Finds the architecture that a call is compiled for."""

import functools
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import jax

from jaxattn.configs.architectures import INTERPRETER, Architecture, architecture
from jaxattn.configs.tables import Tables

# JAX keys its trace and lowering caches on user contexts, so a jitted function is traced again for a new architecture.
_assumed = jax.make_user_context(default_value=None)
# And after tuning.
_tunings = jax.make_user_context(default_value=0)


@dataclass(frozen=True)
class Target:
    """The architectures in reach when a call is traced, most binding first."""

    architectures: tuple[Architecture, ...]
    tables: Tables = field(default_factory=Tables)

    @property
    def likeliest(self) -> Architecture:
        """For checks at trace time, when the platform is not settled yet."""
        return self.architectures[0] if self.architectures else INTERPRETER

    def on(self, platform: str) -> Architecture:
        for arch in self.architectures:
            if arch.platform == platform:
                return arch
        example = "sm90" if platform == "cuda" else "gfx942"
        raise ValueError(f"there is no {platform} device here: name the target, as in JAXATTN_ARCH={example}")


def assume(name: str, units: int | None = None) -> AbstractContextManager[object]:
    """Traces for the named architecture inside a `with` block, whatever device is present."""
    arch, local = architecture(name, units), local_gpu()
    return _assumed(local if local and local.name == arch.name and not units else arch)


def current() -> Target:
    named = None
    if name := os.environ.get("JAXATTN_ARCH"):
        try:
            named = architecture(name)
        except ValueError as error:
            raise ValueError(f"JAXATTN_ARCH: {error}") from None
    architectures = tuple(arch for arch in (_assumed.value, local_gpu(), named) if arch)
    return Target(architectures, Tables.current(Target(architectures).likeliest))


def retrace() -> None:
    """Makes functions that are already jitted look at the tuned tables again."""
    _tunings.set_global(_tunings.get_global() + 1)


@functools.cache
def local_gpu() -> Architecture | None:
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    capability = str(device.compute_capability)  # "9.0" on CUDA, "gfx942" on ROCm
    name = capability if capability.startswith("gfx") else "sm" + capability.replace(".", "")
    return architecture(name, device.core_count)
