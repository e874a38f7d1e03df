"""The back end for TPUs, which runs XLA's convolution on strips of the picture. It is plain JAX, so a CPU runs it too.

A TPU's convolution wants the batch in the 8 sublanes of its registers. Given a smaller batch, the compiler cuts the
picture into strips itself, but joins and re-lays them around every layer. Here a layer does all its work on strips,
from the norm to the residual, so that nothing stands between its join and the next layer's cut, and the two cancel.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import upsampling
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights, activate, finish, join, next_history
from jaxvae.kernels.fallback import Declined
from jaxvae.kernels.norm import Norm

_HEIGHT, _WIDTH = 2, 3
_SUBLANES = 8
_MIN_THICKNESS = 8
"""A strip is copied with two edges, which at this thickness add a quarter."""


@dataclasses.dataclass(frozen=True)
class Strips:
    """Cuts a video's `axis` into `count` strips that lie along the batch, and gives each its neighbours' edges.

    With the rows `a` to `f` in three strips, and `^` and `$` for whatever lies beyond the picture::

        a b c d e f    cut    a b    with_edges    ^ a b c
                              c d                  b c d e
                              e f                  d e f $

    The first strips of all samples come first, so a strip's neighbours are always one batch away.
    """

    axis: int
    count: int

    def cut(self, x: jax.Array) -> jax.Array:
        thickness = x.shape[self.axis] // self.count
        x = x.reshape(*x.shape[: self.axis], self.count, thickness, *x.shape[self.axis + 1 :])
        return lax.collapse(jnp.moveaxis(x, self.axis, 0), 0, 2)

    def join(self, strips: jax.Array) -> jax.Array:
        """Undoes `cut` step for step, so that XLA drops both where one layer's `join` meets the next `cut`."""
        strips = strips.reshape(self.count, len(strips) // self.count, *strips.shape[1:])
        return lax.collapse(jnp.moveaxis(strips, 0, self.axis), self.axis, self.axis + 2)

    def with_edges(self, strips: jax.Array, before: jax.Array | None, after: jax.Array | None) -> jax.Array:
        """Widens each strip by one on both sides. `before` and `after` border the whole picture; None is zeros."""
        batch, thickness = len(strips) // self.count, strips.shape[self.axis]
        firsts = lax.slice_in_dim(strips[batch:], 0, 1, axis=self.axis)
        lasts = lax.slice_in_dim(strips[:-batch], thickness - 1, thickness, axis=self.axis)
        zeros = jnp.zeros_like(firsts[:batch])
        leading = jnp.concatenate([zeros if before is None else before, lasts])
        trailing = jnp.concatenate([firsts, zeros if after is None else after])
        return jnp.concatenate([leading, strips, trailing], self.axis)


def _plan(problem: Problem) -> "OnStrips | None":
    batch = problem.positions[0]
    if batch >= _SUBLANES or not (problem.is_dense_3x3 and _stays_in_strips(problem)):
        return None
    count = _SUBLANES // math.gcd(batch, _SUBLANES)
    # A device's share of the rows is too thin to cut in a model's small layers, and a change of axis costs a copy.
    for axis in (_WIDTH, _HEIGHT) if any(problem.halos) else (_HEIGHT, _WIDTH):
        thickness, rest = divmod(problem.positions[axis], count)
        if thickness >= _MIN_THICKNESS and not rest and _has_a_border_of_one(problem, axis):
            return OnStrips(problem, Strips(axis, count))
    return None


def _stays_in_strips(problem: Problem) -> bool:
    """Returns whether this is a layer of a video that only a per-position norm parts from its neighbour.

    A group norm, or a border that is built beforehand, works on the joined picture: no cut would cancel.
    """
    is_video = problem.taps[0] > 1 or problem.positions[1] > 1
    has_norm = problem.norm is not None or problem.next_norm is not None
    return is_video and has_norm and not problem.normed


def _has_a_border_of_one(problem: Problem, axis: int) -> bool:
    halos = problem.halos if axis == _HEIGHT else (0, 0)
    return all(zeros + rows == 1 for zeros, rows in zip(problem.padding[axis - 1], halos, strict=True))


@dataclasses.dataclass(frozen=True)
class OnStrips:
    problem: Problem
    strips: Strips

    def pack(self, weights: Weights) -> Weights:
        kernel = weights.kernel
        if self.problem.upsample:
            kernel = lax.collapse(upsampling.fold_kernel(kernel), 4)
        return weights._replace(kernel=kernel.astype(self.problem.dtype))

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, strips = self.problem, self.strips
        x, history, residual = jax.tree.map(strips.cut, (operands.x, operands.history, operands.residual))
        x = activate(problem, x, packed.gain)
        padding = [(0, 0) if axis == strips.axis else pair for axis, pair in enumerate(problem.padding, 1)]
        # Three-dimensional even with one tap in time: frames moved into the batch would displace the strips.
        y = lax.conv_general_dilated(
            self._bordered(join(1, history, x), operands.above, operands.below),
            packed.kernel,
            (1, 1, 1),
            padding,
            dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
            precision=problem.precision,
        )
        y = upsampling.interleave(y) if problem.upsample else y
        result = Result(finish(y, packed.bias, residual, x.dtype), None, next_history(history, x))
        return jax.tree.map(strips.join, result)

    def _bordered(self, frames: jax.Array, above: jax.Array | None, below: jax.Array | None) -> jax.Array:
        """Returns the strips with their neighbours' edges and with the halo rows from other devices."""
        if self.strips.axis == _HEIGHT:
            return self.strips.with_edges(frames, above, below)
        above, below = jax.tree.map(self.strips.cut, (above, below))
        return self.strips.with_edges(join(_HEIGHT, above, frames, below), None, None)


class _Tpu(BackEnd):
    name = "tpu"

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.platform not in ("tpu", "cpu"):
            raise Declined(f"needs a TPU, or a CPU to check its values on, not {target}")

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        return target.platform == "tpu"

    def plan(self, problem: Problem) -> Method | None:
        return _plan(problem)

    def trials(self, target: Target) -> Sequence[Problem]:
        """Returns problems that cut the rows, cut the columns, and upsample."""
        half = jnp.dtype(jnp.bfloat16)
        return (
            Problem((1, 2, 64, 12), (3, 3, 3, 96, 96), half, target, norm=Norm()),
            Problem((1, 2, 12, 64), (3, 3, 3, 96, 96), half, target, norm=Norm()),
            Problem((1, 2, 64, 12), (1, 3, 3, 96, 48), half, target, next_norm=Norm(), upsample=True),
        )

    def is_tested(self, target: Target) -> bool:
        return target.platform == "cpu"


TPU = _Tpu()
