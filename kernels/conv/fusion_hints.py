"""Defines what a layer can tell the next one about its result, so that the result need not be read, or even written.

A layer always gives its result as an ordinary array, through which gradients flow. Fusion hints may go beside it, and
carry no gradient. One hint is the result's source: the arrays that it is made from, and how. If the next kernel reads
those instead, nothing uses the result, and XLA drops the pass that would have written it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Video = Float[Array, "batch time height width channels"]
PerChannel = Float[Array, "#batch 1 1 1 channels"]


class Products(NamedTuple):
    """A convolution's result before its epilogue, which computes `combine(parts) * scale + bias`."""

    parts: tuple[Video, ...]
    """Winograd's m + 2 products, with a frame for each tile; or one array, which needs no combining."""
    scale: PerChannel
    bias: PerChannel


class Modulation(NamedTuple):
    """A FiLM scale and shift that vary over the picture. Each of their rows and columns may stand for several."""

    scale: Video
    shift: Video


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine:
    """A norm's result before its last pass, `silu((raw * scale + shift) * modulation.scale + modulation.shift)`."""

    raw: Video
    scale: PerChannel
    shift: PerChannel
    modulation: Modulation | None = None
    silu: bool = dataclasses.field(default=True, metadata={"static": True})


class Rescaled(NamedTuple):
    """A result that is kept in float16, as `raw * scale`."""

    raw: Video
    scale: Float[Array, "batch 1 1 1 1"]


Source = Products | Affine | Rescaled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interior:
    """A convolution's input before it was normed and given a border, and before its last frame was repeated."""

    x: Video
    history: Video | None
    """The frames before `x`, already normed."""
    border: str = dataclasses.field(metadata={"static": True})
    """The padding mode: "zeros", "replicate" or "reflect"."""
    normed: bool = dataclasses.field(metadata={"static": True})


class Moments(NamedTuple):
    """Each channel's statistics over all positions, which a group norm needs of its input."""

    sums: PerChannel
    squares: PerChannel
    peaks: PerChannel
    """The largest magnitudes."""

    @classmethod
    def of(cls, x: Video, positions: tuple[int, ...] = (1, 2, 3)) -> "Moments":
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        peaks = jnp.abs(jax.lax.stop_gradient(y)).max(positions, keepdims=True)
        return cls(y.sum(positions, keepdims=True), (y * y).sum(positions, keepdims=True), peaks)

    def merged(self) -> "Moments":
        """Returns the moments of a whole video, from those of its parts, which lie along time, height and width."""
        parts = (1, 2, 3)
        sums, squares = self.sums.sum(parts, keepdims=True), self.squares.sum(parts, keepdims=True)
        return Moments(sums, squares, self.peaks.max(parts, keepdims=True))

    def merged_at_once(self) -> "Moments":
        """Does `merged` in one launch, for parts that all lie on one device."""

        def merge(a: Moments, b: Moments) -> Moments:
            return Moments(a.sums + b.sums, a.squares + b.squares, jnp.maximum(a.peaks, b.peaks))

        zero = jnp.zeros((), self.sums.dtype)
        whole = jax.lax.reduce(self, Moments(zero, zero, zero), merge, (1, 2, 3))
        return Moments(*(y[:, None, None, None] for y in whole))


@jax.custom_jvp
def known_moments(x: Video, moments: Moments) -> Moments:
    """Returns the `moments` that a kernel has computed, with the derivative of `Moments.of(x)`."""
    return moments


@known_moments.defjvp
def _(primals: tuple[Video, Moments], tangents: tuple[Video, Moments]) -> tuple[Moments, Moments]:
    return primals[1], jax.jvp(Moments.of, primals[:1], tangents[:1])[1]


@jax.custom_jvp
def known_relu(y: Video) -> Video:
    """Returns `y`, to which a kernel has applied a ReLU, with that ReLU's derivative."""
    return y


known_relu.defjvps(lambda tangent, _, y: jnp.where(y > 0, tangent, 0))


class FusionHints(NamedTuple):
    source: Source | None = None
    bound: Float[Array, "batch 1 1 1 1"] | None = None
    """A bound on the L2 norm of each of a sample's positions, which lets Winograd use float16 after any norm."""
    moments: Moments | None = None
    squares: Float[Array, "batch time height width slices"] | None = None
    """Each position's sums of squares, over slices of its channels, which an RMS norm needs of its input."""
    interior: Interior | None = None
    """The input before it was copied to add a border. If there is one, `source` describes its `x`."""


def lengths(x: Video) -> Float[Array, "batch time height width 1"]:
    """Returns the L2 norm of each position."""
    return jnp.linalg.norm(jax.lax.stop_gradient(x).astype(jnp.float32), axis=-1, keepdims=True)
