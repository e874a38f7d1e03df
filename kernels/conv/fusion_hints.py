"""What a layer can tell the next one about its result, so that the result need not be read, or even written.

A layer always gives its result as an ordinary array, through which gradients flow. Notes may go beside it, and
carry none. One is its source: the arrays that it is made from, and how. If the next kernel reads those instead, nothing
uses the result, and XLA drops the pass that would have written it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Video = Float[Array, "batch time height width channels"]
PerChannel = Float[Array, "#batch 1 1 1 channels"]


class Products(NamedTuple):
    """A convolution before its last pass: `combine(parts) * scale + bias`."""

    parts: tuple[Video, ...]
    """Winograd's m + 2 products, with a frame for each tile; or one array, which needs no combining."""
    scale: PerChannel
    bias: PerChannel


class Guide(NamedTuple):
    """A scale and a shift that vary over the picture, each of whose rows and columns stands for several."""

    scale: Video
    shift: Video


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine:
    """A norm before its last pass: `silu((raw * scale + shift) * guide.scale + guide.shift)`."""

    raw: Video
    scale: PerChannel
    shift: PerChannel
    guide: Guide | None = None
    silu: bool = dataclasses.field(default=True, metadata={"static": True})


Source = Products | Affine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interior:
    """A convolution's input before it was normed and given a border, and before its last frame was repeated."""

    x: Video
    history: Video | None
    """Normed, as always."""
    border: str = dataclasses.field(metadata={"static": True})
    """"zeros", "replicate" or "reflect"."""
    normed: bool = dataclasses.field(metadata={"static": True})


class Moments(NamedTuple):
    """Of each channel, over all positions: what a group norm needs of its input."""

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
        """Those of a whole video, from those of its parts, which lie along time, height and width."""
        parts = (1, 2, 3)
        sums, squares = self.sums.sum(parts, keepdims=True), self.squares.sum(parts, keepdims=True)
        return Moments(sums, squares, self.peaks.max(parts, keepdims=True))

    def merged_at_once(self) -> "Moments":
        """The same in one launch, for parts that all lie on one device."""

        def merge(a: Moments, b: Moments) -> Moments:
            return Moments(a.sums + b.sums, a.squares + b.squares, jnp.maximum(a.peaks, b.peaks))

        zero = jnp.zeros((), self.sums.dtype)
        whole = jax.lax.reduce(self, Moments(zero, zero, zero), merge, (1, 2, 3))
        return Moments(*(y[:, None, None, None] for y in whole))


@jax.custom_jvp
def known_moments(x: Video, moments: Moments) -> Moments:
    """`Moments.of(x)` with its derivative, where a kernel has taken them already."""
    return moments


@known_moments.defjvp
def _(primals: tuple[Video, Moments], tangents: tuple[Video, Moments]) -> tuple[Moments, Moments]:
    return primals[1], jax.jvp(Moments.of, primals[:1], tangents[:1])[1]


@jax.custom_jvp
def known_relu(y: Video) -> Video:
    """A ReLU with its derivative, where a kernel has applied it already."""
    return y


known_relu.defjvps(lambda tangent, _, y: jnp.where(y > 0, tangent, 0))


class FusionHints(NamedTuple):
    source: Source | None = None
    bound: Float[Array, "batch 1 1 1 1"] | None = None
    """On the L2 norm of each of a sample's positions. It lets Winograd's float16 follow any norm."""
    moments: Moments | None = None
    squares: Float[Array, "batch time height width slices"] | None = None
    """Each position's sums of squares, over slices of its channels: what an RMS norm needs of its input."""
    interior: Interior | None = None
    """With this, `source` describes the interior's `x`."""


def lengths(x: Video) -> Float[Array, "batch time height width 1"]:
    """The L2 norm of each position."""
    return jnp.linalg.norm(jax.lax.stop_gradient(x).astype(jnp.float32), axis=-1, keepdims=True)
