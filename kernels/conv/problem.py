"""What every back end of the convolution takes and returns.

One call computes, on one device::

    frames    = [history, norm(x)]                     along time
    picture   = zero_pad([above, frames, below])       along height
    raw       = convolve(picture, kernel) + bias + residual
    activated = next_norm(raw)
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxvae.kernels.dispatch import Target
from jaxvae.kernels.norm import Norm

Triple = tuple[int, int, int]
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that is known before its arrays are. Triples are (time, height, width)."""

    positions: tuple[int, int, int, int]
    """Batch, time, height and width of the result, before any upsampling."""
    kernel_shape: tuple[int, ...]
    dtype: Any
    target: Target
    padding: Padding = ((0, 0), (1, 1), (1, 1))
    """Zeros around the picture; history and halos take the place of the padding that they cover."""
    halos: tuple[int, int] = (0, 0)
    """Rows that come as `above` and `below`."""
    strides: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: int = 1
    upsample: bool = False
    """Repeat rows and columns twice before a 3x3 kernel. Padding and halos count rows of the small picture."""
    norm: Norm | None = None
    normed: bool = False
    """`x` has been through `norm` already, which then only tells how large its values can be."""
    next_norm: Norm | None = None
    next_kernel_shape: tuple[int, ...] | None = None
    """Of the convolution after `next_norm`: a hint as to which of the two can apply that norm more cheaply."""
    keep_raw: bool = True
    """Whether `raw` is needed even if `activated` is returned."""
    precision: Any = None
    minor: bool = False
    """A small part of the program's work, such as a clip's first frame: worth few and plain kernels."""

    @property
    def taps(self) -> Triple:
        return self.kernel_shape[0], self.kernel_shape[1], self.kernel_shape[2]

    @property
    def in_channels(self) -> int:
        return self.kernel_shape[3] * self.groups

    @property
    def out_channels(self) -> int:
        return self.kernel_shape[4]

    @property
    def is_half(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 2

    @property
    def is_dense(self) -> bool:
        return self.strides == self.dilation == (1, 1, 1) and self.groups == 1

    @property
    def is_dense_3x3(self) -> bool:
        """The geometry that does nearly all of an autoencoder's work, and that the kernels are written for."""
        return self.is_dense and self.taps[1:] == (3, 3) and self.padding[0] == (0, 0)


class Weights(NamedTuple):
    kernel: jax.Array
    """(time, height, width, in_channels / groups, out_channels)"""
    bias: jax.Array | None = None
    gain: Any = None
    """Of `norm`, if there is one."""
    next_gain: Any = None


class Operands(NamedTuple):
    x: jax.Array
    """(batch, time, height, width, channels)"""
    history: jax.Array | None = None
    """The frames before `x`, already normed."""
    above: jax.Array | None = None
    """Halo rows of the history's frames and then of those of `x`, already normed."""
    below: jax.Array | None = None
    residual: jax.Array | None = None


class Result(NamedTuple):
    raw: jax.Array | None
    activated: jax.Array | None
    """None unless the method fuses `next_norm`."""
    history: jax.Array | None
    """The last frames of `[history, norm(x)]`, as many as came in."""


class Method(Protocol):
    """One way to solve one problem."""

    @property
    def problem(self) -> Problem: ...

    def pack(self, weights: Weights) -> Any:
        """Re-lays the weights. Kept apart from `run` so that it can leave a loop over chunks."""

    def run(self, operands: Operands, packed: Any) -> Result: ...


def activate(problem: Problem, x: jax.Array, gain: jax.Array, *, apart: bool = False) -> jax.Array:
    """`x` as the kernel should see it. `apart` keeps XLA from fusing the norm with its neighbours."""
    if problem.norm is None or problem.normed:
        return x
    if not (apart or problem.minor):
        return problem.norm(x, gain)
    # For a GPU, XLA compiles a lone norm of a flat list of pixels ten times faster than one in five dimensions.
    pixels = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    return jax.lax.optimization_barrier(problem.norm(pixels, gain)).reshape(x.shape)


def join(axis: int, *parts: jax.Array | None) -> jax.Array:
    """Concatenates the parts that are there."""
    return jnp.concatenate([part for part in parts if part is not None], axis)


def next_history(history: jax.Array | None, x: jax.Array) -> jax.Array | None:
    if history is None:
        return None
    count, frames = history.shape[1], x.shape[1]
    return x[:, frames - count :] if frames >= count else join(1, history[:, frames:], x)


def finish(y: jax.Array, bias: jax.Array | None, residual: jax.Array | None, dtype: Any) -> jax.Array:
    """Adds bias and residual with a single rounding."""
    y = y.astype(jnp.promote_types(dtype, jnp.float32))
    if bias is not None:
        y = y + jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    if residual is not None:
        y = y + residual.astype(y.dtype)
    return y.astype(dtype)
