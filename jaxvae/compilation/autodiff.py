"""Lets a hand-written kernel be differentiated, in both modes and to any order, also inside `shard_map`.

A kernel's tangent is one primitive, which is linear in its inputs' tangents. Forward mode evaluates it, by a reference
that JAX can differentiate. Reverse mode transposes it, by that reference or by kernels for the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxvae.compilation.jax_internals import varying_axes
from jaxvae.compilation.kernel_export import start_workers

Arrays = Sequence[jax.Array]
Cotangents = Sequence[jax.Array | None]
"""A list of cotangents, in which None stands for zeros."""


class Backward(Protocol):
    """A backward pass written by hand."""

    @property
    def modules(self) -> Sequence[str]:
        """The modules that a worker must import to lower its kernels."""

    def residuals(self, results: PyTree) -> PyTree:
        """Returns the part of the results that the backward pass needs."""

    def is_usable(self) -> bool:
        """Returns whether it may be used. This is asked only when a gradient is taken."""

    def __call__(self, args: PyTree, kept: PyTree, cotangents: PyTree, wanted: PyTree) -> PyTree:
        """Returns the gradients of the `args` whose flag in `wanted` is set. None stands for zeros, in and out."""


def with_gradient_of(
    reference: Callable[..., PyTree], kernel: Callable[..., PyTree], *args: PyTree, backward: Backward | None = None
) -> PyTree:
    """Returns `kernel(*args)`, with the derivatives of `reference(*args)`, which must compute the same thing.

    Either may give None for results that it does not compute, and those carry no gradient. `backward` takes the place
    of the reference in reverse mode, and for first derivatives only.
    """
    # Under `shard_map` a gradient must vary over the same mesh axes as its input, and a kernel's output comes back
    # with no such type. Making everything vary alike settles both.
    vary = functools.partial(_vary, frozenset().union(*map(varying_axes, jax.tree.leaves(args))))

    @jax.custom_jvp
    def op(*args: PyTree) -> PyTree:
        return vary(kernel(*args))

    def derivative(args: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
        results = op(*args)
        kept = None if backward is None else backward.residuals(results)
        saved, structure = jax.tree.flatten((args, kept))
        wanted = _are_nonzero(tangents)
        types = jax.tree.map(lambda y: jax.typeof(y).to_tangent_aval(), results)
        call = _Derivative(reference, backward, vary, structure, wanted, types)
        linear = _Linear(len(saved), call.push_forward, call.pull_back, jax.tree.leaves(types))
        pushed = _tangent.bind(*saved, *call.select(tangents), linear=linear)
        return results, jax.tree.unflatten(jax.tree.structure(results), pushed)

    op.defjvp(derivative, symbolic_zeros=True)
    return op(*vary(args))


def differentiated_as(other: Callable[..., PyTree], fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns `fn(*args)`, unless it is differentiated: then `other(*args)` gives the results and their derivatives."""

    def derivative(args: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
        wanted = _are_nonzero(tangents)
        return jax.jvp(_of_selected(other, wanted, args), [_select(wanted, args)], [_select(wanted, tangents)])

    op = jax.custom_jvp(lambda *args: fn(*args))
    op.defjvp(derivative, symbolic_zeros=True)
    return op(*args)


def opaque(kernel: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wraps `kernel` for `with_gradient_of`, so that `vmap` loops over it and the mutable arrays in it are hidden.

    JAX cannot lower a `custom_jvp` in which it sees those.
    """

    def call(*args: PyTree) -> PyTree:
        program, results = jax.make_jaxpr(kernel, return_shape=True)(*args)
        if program.effects:
            leaves = _sealed.bind(*jax.tree.leaves(args), program=program)
        else:
            leaves = jaxpr_as_fun(program)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return jax.custom_batching.sequential_vmap(call)


def _vary(axes: frozenset[Hashable], tree: PyTree) -> PyTree:
    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """One call's derivative, which maps the tangents of the `wanted` arguments to those of all results, as lists."""

    reference: Callable[..., PyTree]
    backward: Backward | None
    vary: Callable[[PyTree], PyTree]
    saved: PyTreeDef
    """The tree structure of the arguments and the backward pass's residuals."""
    wanted: PyTree
    results: PyTree
    """The types of the results' tangents."""

    def select(self, like_args: PyTree) -> list[PyTree]:
        return _select(self.wanted, like_args)

    def push_forward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        args, _ = jax.tree.unflatten(self.saved, saved)
        return jax.jvp(functools.partial(self._by_reference, args), [self.select(args)], [list(tangents)])[1]

    def pull_back(self, saved: Arrays, cotangents: Cotangents) -> Arrays:
        def by_reference(saved: Arrays, cotangents: Cotangents) -> Arrays:
            args, _ = jax.tree.unflatten(self.saved, saved)

            def nonzero(selected: Arrays) -> Cotangents:
                results = zip(self._by_reference(args, selected), cotangents, strict=True)
                return [None if cotangent is None else y for y, cotangent in results]

            return jax.vjp(nonzero, self.select(args))[1](list(cotangents))[0]

        def by_kernels(saved: Arrays, cotangents: Cotangents) -> Arrays:
            assert self.backward is not None
            start_workers(self.backward.modules)
            args, kept = jax.tree.unflatten(self.saved, saved)
            shaped = jax.tree.unflatten(jax.tree.structure(self.results), cotangents)
            pairs = zip(self.select(args), self.select(self.backward(args, kept, shaped, self.wanted)), strict=True)
            return [jnp.zeros_like(x) if gradient is None else gradient.astype(x.dtype) for x, gradient in pairs]

        if self.backward is None or not self.backward.is_usable():
            return by_reference(saved, cotangents)
        return with_gradient_of(by_reference, opaque(by_kernels), saved, cotangents)

    def _by_reference(self, args: PyTree, selected: Arrays) -> Arrays:
        results = _of_selected(self.reference, self.wanted, args)(selected)
        return self.vary([jnp.zeros(t.shape, t.dtype) if y is None else y for t, y in _pairs(self.results, results)])


def _are_nonzero(tangents: PyTree) -> PyTree:
    return jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)


def _select(wanted: PyTree, like_args: PyTree) -> list[PyTree]:
    return [x for flag, x in _pairs(wanted, like_args) if flag]


def _of_selected(fn: Callable[..., PyTree], wanted: PyTree, args: PyTree) -> Callable[[Arrays], PyTree]:
    """Returns `fn` as a function of the `wanted` arrays among its arguments."""

    def call(selected: Arrays) -> PyTree:
        fresh = iter(selected)
        return fn(*jax.tree.map(lambda flag, x: next(fresh) if flag else x, wanted, args))

    return call


def _pairs(full: PyTree, partial: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Pairs each leaf of `full` with that of `partial`, where either may have None for any part of the other."""
    found = dict(jax.tree.leaves_with_path(partial))
    return [(leaf, found.get(path)) for path, leaf in jax.tree.leaves_with_path(full)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    """A map that is linear in all but its first `saved` operands, its transpose, and the types of its results."""

    saved: int
    push_forward: Callable[[Arrays, Arrays], Arrays]
    pull_back: Callable[[Arrays, Cotangents], Arrays]
    types: Sequence[jax.core.ShapedArray]

    def __call__(self, *operands: jax.Array) -> Arrays:
        return self.push_forward(operands[: self.saved], operands[self.saved :])


def _evaluate(*operands: jax.Array, linear: _Linear) -> Arrays:
    return linear(*operands)


def _transpose(cotangents: Sequence[PyTree], *operands: PyTree, linear: _Linear) -> list[PyTree]:
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in nonzero):
        return [None] * len(operands)
    gradients = linear.pull_back(list(operands[: linear.saved]), nonzero)
    pairs = zip(operands[linear.saved :], gradients, strict=True)
    return [None] * linear.saved + [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _differentiate(operands: Arrays, tangents: Sequence[PyTree], *, linear: _Linear) -> PyTree:
    return jax.jvp(linear, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(axis: Any, operands: Arrays, dimensions: Sequence[int | None], *, linear: _Linear) -> PyTree:
    """Batches the primitive. Every tangent gets the batch in front, so the transpose sums it where one had none."""
    if all(dimension is None for dimension in dimensions):
        return _tangent.bind(*operands, linear=linear), [None] * len(linear.types)
    count = linear.saved
    pairs = zip(operands[count:], dimensions[count:], strict=True)
    tangents = [batching.bdim_at_front(x, dimension, axis.size, axis.explicit_mesh_axis) for x, dimension in pairs]

    def mapped(fn: Callable[[Arrays, PyTree], Arrays]) -> Callable[[Arrays, PyTree], Arrays]:
        return lambda saved, arrays: jax.vmap(fn, (list(dimensions[:count]), 0))(list(saved), arrays)

    push_forward = mapped(linear.push_forward)
    types = jax.make_jaxpr(push_forward)(operands[:count], tangents).out_avals
    batched = _Linear(count, push_forward, mapped(linear.pull_back), types)
    return _tangent.bind(*operands[:count], *tangents, linear=batched), [0] * len(types)


def _run(*leaves: jax.Array, program: ClosedJaxpr) -> Arrays:
    return jaxpr_as_fun(program)(*leaves)


_sealed = Primitive("sealed_kernel")
_sealed.multiple_results = True
_sealed.def_impl(_run)
_sealed.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_sealed, mlir.lower_fun(_run))

_tangent = Primitive("kernel_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, linear: list(linear.types))
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _differentiate
batching.fancy_primitive_batchers[_tangent] = _batch
