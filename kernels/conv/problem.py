"""Defines what every back end of the convolution takes and returns.

One call computes, on one device::

    frames    = [history, norm(x)]                     along time
    picture   = zero_pad([above, frames, below])       along height
    raw       = convolve(picture, kernel) + bias + residual
    activated = next_norm(raw)
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.fusion_hints import FusionHints, Video
from jaxvae.kernels.norm import Norm

Triple = tuple[int, int, int]
Padding = tuple[tuple[int, int], ...]

_TF32_PRECISIONS = None, "default", "high", "bfloat16", "tensorfloat32", Precision.DEFAULT, Precision.HIGH


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that is known before its arrays are. Triples are (time, height, width)."""

    positions: tuple[int, int, int, int]
    """The batch, time, height and width of the result, before any upsampling."""
    kernel_shape: tuple[int, ...]
    dtype: DTypeLike
    target: Target
    padding: Padding = ((0, 0), (1, 1), (1, 1))
    """The zeros around the picture. History and halos take the place of the padding that they cover."""
    halos: tuple[int, int] = (0, 0)
    """The numbers of rows that come as `above` and `below`."""
    strides: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: int = 1
    upsample: bool = False
    """Whether rows and columns are doubled before a 3x3 kernel. Padding and halos count rows of the small picture."""
    norm: Norm | None = None
    normed: bool = False
    """Whether `x` has been through `norm` already, which then only tells how large its values can be."""
    next_norm: Norm | None = None
    next_kernel_shape: tuple[int, ...] | None = None
    """The kernel of the convolution after `next_norm`, which tells which of the two can apply that more cheaply."""
    keep_raw: bool = True
    """Whether `raw` is needed even if `activated` is returned."""
    bounded: bool = False
    """Whether the fusion hints on `x` have a bound."""
    has_interior: bool = False
    """Whether the fusion hints on `x` have an interior."""
    needs_moments: bool = False
    """Whether a group norm follows, which can use the result's moments."""
    fuses_relu: bool = False
    """Whether only a ReLU reads `raw`, so that a method may apply it without changing any result or gradient."""
    precision: jax.lax.PrecisionLike = None
    scales_to_float16: bool = False
    """Whether float32 operands are scaled into float16's range, and multiplied in that."""
    minor: bool = False
    """Whether this is a small part of the program, such as a clip's first frame, worth only few and plain kernels."""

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
    def out_positions(self) -> tuple[int, int, int, int]:
        """The result's batch, time, height and width, after any upsampling."""
        (batch, frames, height, width), scale = self.positions, 2 if self.upsample else 1
        return batch, frames, scale * height, scale * width

    @property
    def origin(self) -> tuple[int, int]:
        """The input row and column under the first tap of the first result."""
        return -self.padding[1][0], -self.padding[2][0]

    @property
    def is_cheap(self) -> bool:
        """Whether the layer is minor, or takes up to 16 latent channels and is over in tens of microseconds."""
        products = math.prod(self.positions) * math.prod(self.kernel_shape)
        return self.minor or (self.in_channels <= 16 and self.out_channels >= 256 and products <= 2**33)

    @property
    def is_joined(self) -> bool:
        """Whether the picture has rows or frames that lie in neither the history nor one array of new frames."""
        return any(self.halos) or self.has_interior

    @property
    def is_half(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 2

    @property
    def allows_tf32(self) -> bool:
        """Whether `precision` lets a GPU round float32 operands to the 10 bits of TensorFloat-32."""
        return self.precision in _TF32_PRECISIONS

    @property
    def is_dense(self) -> bool:
        return self.strides == self.dilation == (1, 1, 1) and self.groups == 1

    @property
    def is_dense_3x3(self) -> bool:
        """Whether this is the geometry that the kernels are written for, which does nearly all of a model's work."""
        return self.is_dense and self.taps[1:] == (3, 3) and self.padding[0] == (0, 0)

    @property
    def is_strided_3d(self) -> bool:
        """Whether the kernel is strided and spans several frames of up to 3x3 pixels, as in a video's encoder."""
        is_plain = self.dilation == (1, 1, 1) and self.groups == 1 and self.padding[0] == (0, 0)
        return is_plain and self.taps[0] > 1 and max(self.taps[1:]) <= 3 and max(self.strides) > 1


class Weights(NamedTuple):
    kernel: Float[Array, "time_taps row_taps column_taps in_channels_per_group out_channels"]
    bias: Float[Array, " out_channels"] | None = None
    gain: Float[Array, " in_channels"] | None = None
    """The gain of `norm`, if there is one."""
    next_gain: Float[Array, " out_channels"] | None = None


class Operands(NamedTuple):
    x: Float[Array, "batch time height width in_channels"]
    history: Float[Array, "batch past height width in_channels"] | None = None
    """The frames before `x`, already normed."""
    above: Float[Array, "batch past+time rows_above width in_channels"] | None = None
    """The halo rows of the history's frames and then of those of `x`, already normed."""
    below: Float[Array, "batch past+time rows_below width in_channels"] | None = None
    residual: Float[Array, "batch out_time out_height out_width out_channels"] | None = None
    hints: FusionHints = FusionHints()
    """The fusion hints on `x`."""


class Result(NamedTuple):
    raw: Float[Array, "batch out_time out_height out_width out_channels"] | None
    activated: Float[Array, "batch out_time out_height out_width out_channels"] | None
    """The result after `next_norm`, or None if the method does not fuse that."""
    history: Float[Array, "batch past height width in_channels"] | None
    """The last frames of `[history, norm(x)]`, as many as came in."""
    hints: FusionHints = FusionHints()
    """The fusion hints on `raw`."""


class Method(Protocol):
    """One way to solve one problem."""

    @property
    def problem(self) -> Problem: ...

    def pack(self, weights: Weights) -> PyTree:
        """Lays the weights out for `run`. It is a function of its own so that it can be hoisted out of a loop."""

    def run(self, operands: Operands, packed: PyTree) -> Result: ...


def applies_relu(method: Method) -> bool:
    """Returns whether the method's `raw` has been through the ReLU that follows it."""
    return getattr(method, "fuses_relu", False)


def activate(problem: Problem, x: Video, gain: Float[Array, " channels"] | None, *, apart: bool = False) -> Video:
    """Returns `x` after the problem's norm, if that is still to be applied. `apart` keeps XLA from fusing it."""
    if problem.norm is None or problem.normed:
        return x
    assert gain is not None
    if not (apart or problem.minor):
        return problem.norm(x, gain)
    # For a GPU, XLA compiles a lone norm of a flat list of pixels ten times faster than one in five dimensions.
    pixels = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    return jax.lax.optimization_barrier(problem.norm(pixels, gain)).reshape(x.shape)


def join(axis: int, *parts: Video | None) -> Video:
    """Concatenates the parts that are not None."""
    return jnp.concatenate([part for part in parts if part is not None], axis)


def stacked(problem: Problem, operands: Operands, x: Video) -> Video:
    """Returns a normed `x` with its history and halos, and the frames under the time taps stacked as channels."""
    video = join(2, operands.above, join(1, operands.history, x), operands.below)
    return join(4, *(video[:, tap : tap + problem.positions[1]] for tap in range(problem.taps[0])))


def stacked_kernel(kernel: jax.Array) -> jax.Array:
    """Stacks a kernel's time taps into its input channels."""
    return jnp.concatenate(jnp.unstack(kernel), 2)[None]


def widen(x: Any, channels: int) -> Any:
    """Appends channels of zeros to an array, if there is one."""
    return None if x is None else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, channels - x.shape[-1])])


def next_history(history: Video | None, x: Video) -> Video | None:
    if history is None:
        return None
    count, frames = history.shape[1], x.shape[1]
    return x[:, frames - count :] if frames >= count else join(1, history[:, frames:], x)


def finish(y: Video, bias: Float[Array, " channels"] | None, residual: Video | None, dtype: DTypeLike) -> Video:
    """Adds bias and residual with a single rounding."""
    y = y.astype(jnp.promote_types(dtype, jnp.float32))
    if bias is not None:
        y = y + jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    if residual is not None:
        y = y + residual.astype(y.dtype)
    return y.astype(dtype)


def count_frames(video: Video | None) -> int:
    return 0 if video is None else video.shape[1]
