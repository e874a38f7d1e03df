"""Avoids a fault in XLA's partitioner, which is mended in JAX 0.12.1.

If a convolution's input is split in space over one mesh axis and replicated over another, the gradient of its kernel
is summed over both, and so comes out several times too large. For a grouped convolution, a split of the batch is
enough. Our own convolutions run per device and are not affected. `nnx.Conv` has a hook by which we avoid the fault;
the gradient of any other convolution is refused.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.dtypes import float0
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import PyTree

from jaxvae.parallel.mesh._closures import is_node
from jaxvae.parallel.mesh._layout import BATCH, TIME, Layout, ambient_mesh, settings

SAFE_SCOPE = "unsplit"
"""The named scope of operations whose operands are whole in space, and which the fault therefore spares."""


def at_risk(mesh: Mesh | AbstractMesh | None, layout: Layout) -> bool:
    if mesh is None or jax.__version_info__ >= (0, 12, 1) or sum(size > 1 for size in mesh.axis_sizes) < 2:
        return False
    return _splits_space(layout) or 1 < layout.counts[BATCH] < mesh.size


def _splits_space(layout: Layout) -> bool:
    return math.prod(layout.counts[TIME:]) > 1


@contextlib.contextmanager
def safe_flax_convolutions(tree: PyTree) -> Iterator[None]:
    """Makes each `nnx.Conv` in `tree` gather its input for its kernel's gradient, if the current mesh is at risk.

    `tree` must be a trace's own copy of the modules, because they are changed for the length of the block.
    """
    nodes = nnx.iter_graph(tree, graph=True) if at_risk(ambient_mesh(), settings().layout) else ()
    convs = [node for _, node in nodes if isinstance(node, nnx.Conv)]
    convs = [conv for conv in convs if conv.conv_general_dilated is lax.conv_general_dilated]
    for conv in convs:
        conv.conv_general_dilated = _safe_convolution
    try:
        yield
    finally:
        for conv in convs:
            conv.conv_general_dilated = lax.conv_general_dilated


def _safe_convolution(x: jax.Array, kernel: jax.Array, *args: Any, **options: Any) -> jax.Array:
    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        with jax.named_scope(SAFE_SCOPE):
            return lax.conv_general_dilated(x, kernel, *args, **options)

    def whole_in_space(x: jax.Array) -> jax.Array:
        # With groups of channels, the fault strikes a split of the batch too.
        batch = PartitionSpec.UNCONSTRAINED if options.get("feature_group_count", 1) == 1 else None
        return lax.with_sharding_constraint(x, PartitionSpec(batch, *[None] * (x.ndim - 1)))

    def derivative(primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (dx, dkernel) = primals, tangents
        terms = [] if isinstance(dx, SymbolicZero) else [plain(dx, kernel)]
        if not isinstance(dkernel, SymbolicZero):
            terms.append(whole_in_space(plain(whole_in_space(x), dkernel)))
        return convolve(x, kernel), functools.reduce(lax.add, terms)

    if jax.sharding.get_abstract_mesh().manual_axes:
        return plain(x, kernel)
    convolve = jax.custom_jvp(plain)
    convolve.defjvp(derivative, symbolic_zeros=True)
    return convolve(x, kernel)


def guard_gradients(program: core.ClosedJaxpr, layout: Layout) -> Callable[[PyTree], PyTree]:
    """Refuses a program whose gradient may be wrong, or returns a wrapper for its results that refuses one later."""
    if not _checked_convolutions(program, layout):
        return lambda results: results

    def backward(*args: jax.Array) -> PyTree:
        results, pull_back = jax.vjp(core.jaxpr_as_fun(program), *args)
        return pull_back([y if jnp.issubdtype(y.dtype, jnp.inexact) else np.zeros(y.shape, float0) for y in results])

    def derivative(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        _checked_convolutions(jax.make_jaxpr(backward)(*program.in_avals), layout)
        return primals[0], tangents[0]

    guard = jax.custom_jvp(lambda y: y)
    guard.defjvp(derivative)
    return lambda tree: jax.tree.map(lambda y: y if is_node(y) else guard(y), tree, is_leaf=is_node)


def _checked_convolutions(program: core.ClosedJaxpr, layout: Layout) -> list[core.JaxprEqn]:
    convolutions = list(_partitioned_convolutions(program.jaxpr))
    # A kernel's gradient is the convolution that has the input's batch in the place of its channels.
    gradients = [conv for conv in convolutions if conv.params["dimension_numbers"].lhs_spec[1] == 0]
    if any(_splits_space(layout) or conv.params["batch_group_count"] > 1 for conv in gradients):
        raise ValueError(
            f"On a mesh of several axes, XLA in JAX {jax.__version__} can miscompute the gradient of nnx.ConvTranspose "
            "and of jax.lax's convolutions. Use jaxvae.nn.ConvTranspose or jaxvae.nn.Conv, wrap the layer in "
            "jaxvae.parallel.unsplit, use a mesh of one axis, or install JAX 0.12.1 or later."
        )
    return convolutions


def _partitioned_convolutions(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "shard_map" or SAFE_SCOPE in str(eqn.source_info.name_stack):
            continue
        if eqn.primitive is lax.conv_general_dilated_p:
            yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _partitioned_convolutions(inner)
