"""Every op under JAX's transformations. An op is here because it has a workload, and needs no code of its own.

Checks that only trace take every example. Those that run take each workload's first.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxattn import explain
from jaxattn.tools import workloads

IMPLEMENTATIONS = (None, "triton", "portable", "xla")


def first_call(kind):
    """With a size that two devices can divide."""
    call, axis = workloads.named(None, kind)[0].small, kind.DIVIDED or kind.AXES[0]
    return grown(call, axis, getattr(call, axis) % 2)


def grown(call, axis, more):
    return replace(call, **{axis: getattr(call, axis) + more})


every_op = pytest.mark.parametrize("name", [kind.NAME for kind in workloads.kinds()])
every_example = pytest.mark.parametrize("call", [pytest.param(x.small, id=x.name) for x in workloads.named(None)])


class Subject:
    """A call, two sets of inputs for it, and plain JAX's results with no transformation."""

    def __init__(self, call):
        self.call, drawn, prepare = call, jax.device_get(call.draw()), jax.jit(call.prepare)
        other = {name: x if call.inputs()[name].values else np.flip(x) for name, x in drawn.items()}
        self.x, self.other = jax.device_get((prepare(drawn), prepare(other)))
        self.plain = jax.jit(self.run("xla"))

    def run(self, implementation):
        return functools.partial(self.call.run, implementation=implementation)

    def check(self, got, x=None):
        assert_close(got, self.plain(self.x if x is None else x))


def assert_close(got, expected, what=""):
    """As in `doctor`: within 2 rounding steps overall, and 8 at worst. A step is bf16's, or FP8's for 8-bit results."""
    assert types(got) == types(expected), what
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        step, x, y = 2**-4 if x.dtype.itemsize == 1 else 2**-7, np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.isfinite(y).all(), what
        assert np.linalg.vector_norm(x - y) <= 2 * step * np.linalg.vector_norm(y), what
        assert np.abs(x - y).max(initial=0) <= 8 * step * np.abs(y).max(initial=0), what


@functools.cache
def subject_of(name):
    return Subject(first_call(next(kind for kind in workloads.kinds() if name == kind.NAME)))


def runs(test):
    return pytest.mark.shares_references(every_op(test))


def stacked(*trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def item(tree, *index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def types(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def two_devices(kind):
    devices = jax.devices()[:2]
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


@every_example
def test_every_implementation_has_the_same_types_under_strict_promotion(call):
    x = call.like()
    expected = types(jax.eval_shape(call.run, x))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for implementation in IMPLEMENTATIONS:
            assert types(jax.eval_shape(functools.partial(call.run, implementation=implementation), x)) == expected
        # These trace what lowering would: the plain form, and the JAX code round each chip's kernels.
        for arch in (None, "sm90", "gfx942"):
            assert explain(call.run, x, arch=arch)


@runs
def test_nested_vmap_equals_a_loop(name):
    """The outer one maps every input. The inner one maps the first alone, along its last axis."""
    subject = subject_of(name)
    first, inputs = next(iter(subject.call.inputs())), (subject.x, subject.other)

    def outer(x, own):
        return jax.vmap(lambda own: subject.run("triton")(x | {first: own}), -1)(own)

    own = jax.tree.map(lambda *pair: np.stack(pair, -1), *(x[first] for x in inputs))
    got = jax.jit(jax.vmap(outer))(stacked(*inputs), stacked(own, own))
    for i, j in ((0, 1), (1, 0), (1, 1)):
        subject.check(item(got, i, j), inputs[i] | {first: inputs[j][first]})


@runs
@pytest.mark.parametrize(("kind", "implementation"), [(AxisType.Auto, "triton"), (AxisType.Explicit, None)], ids=str)
def test_a_mesh_divides_the_work(name, kind, implementation):
    subject, mesh = subject_of(name), two_devices(kind)
    axis = subject.call.DIVIDED or subject.call.AXES[0]
    size = getattr(subject.call, axis)

    def divided(x, larger):
        spec = ["x" if sizes == (size, size + 2) else None for sizes in zip(x.shape, larger.shape, strict=True)]
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    with jax.set_mesh(mesh):
        x = jax.tree.map(divided, subject.x, grown(subject.call, axis, 2).like())
        assert any("x" in leaf.sharding.spec for leaf in jax.tree.leaves(x))
        got = jax.jit(subject.run(implementation))(x)
    subject.check(got)


@runs
def test_checkpoint_under_scan_inside_shard_map(name):
    """The gradients of replicated inputs are summed over the devices."""
    subject, mesh = subject_of(name), two_devices(AxisType.Auto)
    shared = {key: subject.x[key] for key in subject.call.DIFFERENTIABLE[1:] if key in subject.x}
    inputs = [subject.x, subject.other | shared][: mesh.size]

    def scanned(x):
        layer = jax.checkpoint(functools.partial(subject.call.forward, implementation="triton"))
        results = jax.lax.scan(lambda _, x: (None, layer(x)), None, jax.tree.map(lambda y: jnp.stack([y, y]), x))[1]
        return jax.tree.map(lambda leaf: leaf[1], results)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    def run(x, shared):
        results = subject.call.step(scanned, jax.tree.map(lambda leaf: leaf[0], x) | shared)
        return jax.tree.map(lambda leaf: leaf[None], results)

    got, expected = jax.jit(run)(stacked(*inputs), shared), [subject.plain(x) for x in inputs]
    sums = {key: sum(each[key] for each in expected) for key in shared if key in expected[0]}
    for i, each in enumerate(expected):
        assert_close(item(got, i), each | sums)


@runs
def test_an_export_serialises(name):
    subject = subject_of(name)
    checks = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    exported = jax.export.export(jax.jit(subject.run(None)), disabled_checks=checks)(subject.x)
    subject.check(jax.export.deserialize(exported.serialize()).call(subject.x))


@runs
def test_plain_jax_exports_for_any_batch(name):
    subject = subject_of(name)
    axis, [batch] = subject.call.AXES[0], jax.export.symbolic_shape("batch")
    like = replace(subject.call, **{axis: batch}).like()
    exported = jax.export.export(jax.jit(subject.run("xla")))(like)
    subject.check(exported.call(subject.x))
    larger = grown(subject.call, axis, 1).like()
    assert types(jax.eval_shape(exported.call, larger)) == types(jax.eval_shape(subject.plain, larger))


@runs
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_eagerly_on_numpy_arrays_in_the_strict_and_debugging_modes(name, implementation):
    subject = subject_of(name)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(subject.x))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_infs(), jax.debug_nans():
        got = subject.run(implementation)(subject.x)
    subject.check(got)


@runs
def test_any_axis_may_be_empty(name):
    whole = subject_of(name).call
    for axis in whole.AXES:
        call = replace(whole, **{axis: 0})

        @jax.jit
        def both(drawn, call=call):
            return [call.run(call.prepare(drawn), implementation=how) for how in ("triton", "xla")]

        assert_close(*both(call.draw()), axis)
