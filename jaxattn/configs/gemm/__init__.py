"""GEMM's problem record, configs and rules."""

from collections.abc import Sequence

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import hopper, portable, serving
from jaxattn.configs.gemm.problem import FEW_ROWS, GemmProblem
from jaxattn.configs.selection import Choice, Config
from jaxattn.formats import SCALE_BLOCK

type GemmConfig = portable.PortableGemm | hopper.HopperGemm | serving.HopperServingGemm

CONFIGS = portable.PortableGemm, hopper.HopperGemm, serving.HopperServingGemm


def _choice(config: GemmConfig, problem: GemmProblem, arch: Architecture) -> Choice:
    load = problem.tiles(config.block_m, config.block_n) * config.splits / arch.units
    return Choice(config, f"the tiling with the least estimated time; {load:.3g} tiles a unit")


def portable_rule(problem: GemmProblem, arch: Architecture) -> Choice:
    if limit := problem.too_large():
        return Choice(None, limit)
    return _choice(portable.ranked(problem, arch)[0], problem, arch)


def hopper_rule(problem: GemmProblem, arch: Architecture) -> Choice:
    if why := hopper.ineligible(problem, arch):
        return Choice(None, why)
    return _choice(hopper.ranked(problem, arch)[0], problem, arch)


def suits_serving(problem: GemmProblem, arch: Architecture) -> bool:
    """Quantised weights beside 16-bit inputs, and few rows."""
    few = problem.m <= FEW_ROWS and not problem.invariant
    return arch.name == "sm90" and problem.itemsizes[0] == 2 and (problem.quantised or few)


def serving_rule(problem: GemmProblem, arch: Architecture) -> Choice:
    if why := serving.ineligible(problem, arch):
        return Choice(None, why)
    config = serving.ranked(problem, arch)[0]
    load = problem.tiles(config.block_m, config.block_n) * config.splits / arch.units
    return Choice(config, f"the weights are the MMA's first operand; {load:.3g} thread blocks an SM")


def retiled(config: Config, problem: GemmProblem, arch: Architecture) -> Config:
    """Tiles that fill the chip at one M may leave much of it idle at another."""
    if isinstance(config, serving.HopperServingGemm):
        return serving.ranked(problem, arch)[0]
    if not isinstance(config, hopper.HopperGemm) or problem.m <= FEW_ROWS:
        return config
    best = hopper.ranked(problem, arch)[0]
    return best if best.time(problem, arch) < 0.95 * config.time(problem, arch) else config


def narrows(config: Config | None, problem: GemmProblem) -> bool:
    """Whether the kernel's epilogue can quantise the results: a warpgroup must hold whole blocks of them."""
    if not isinstance(config, hopper.HopperGemm) or config.splits > 1 or not config.staged:
        return False
    sizes = problem.n // problem.halves, *config.widths(problem, problem.halves)
    return problem.quantised and problem.out_dtype is None and not any(size % SCALE_BLOCK for size in sizes)


def prefer_plain(problem: GemmProblem, arch: Architecture) -> str | None:
    if problem.quantised or (suits_serving(problem, arch) and not serving.ineligible(problem, arch)):
        return None
    if problem.epilogue in (None, "bias"):
        return "this shape is not tuned, and a kernel would fuse nothing that XLA's dot does not"
    if problem.dtype == "float32":
        return "this shape is not tuned, and in fp32 XLA's dot gains more than fusion would"
    return None


def candidates(problem: GemmProblem, arch: Architecture) -> Sequence[Config]:
    """The sm90 kernel's best, if it is eligible, with the portable kernel's dealt in where they have a chance."""
    own, others = hopper.ranked(problem, arch), portable.ranked(problem, arch)
    if problem.m <= 16:
        return [*own[:3], *others[:2], *own[3:], *others[2:]]
    return [*own[:6], *others[:1], *own[6:], *others[1:]]


def candidates_with_serving(problem: GemmProblem, arch: Architecture) -> Sequence[Config]:
    own, others = serving.ranked(problem, arch) if suits_serving(problem, arch) else [], candidates(problem, arch)
    return [*own[:5], *others[:3], *own[5:], *others[3:]]
