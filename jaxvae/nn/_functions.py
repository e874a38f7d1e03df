"""Functions that look at neighbours as the layers do, for operands and sizes that a model computes as it runs."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.kernels.transformer.rotary import Rotary
from jaxvae.nn._conv import Conv
from jaxvae.nn._geometry import check_streams
from jaxvae.nn._layer import Layer, State, Step, Video
from jaxvae.nn._norm import RMSNorm
from jaxvae.nn._resize import Resize
from jaxvae.nn._temporal import TemporalAttention
from jaxvae.nn._transpose import ConvTranspose
from jaxvae.parallel.collectives import frame_attention, splitting_tokens, token_attention
from jaxvae.parallel.mesh import TIME, Placement, has_settings, shard


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None, *, transposed: bool = False, **options: Any
) -> jax.Array:
    """Applies a `Conv`, or a `ConvTranspose`, that has this `kernel` and `bias` and these `options`.

    Examples:
        >>> nn.convolve(jnp.ones((1, 6, 4, 3)), jnp.ones((2, 2, 1, 3)), strides=2, feature_group_count=3).shape
        (1, 3, 2, 3)
    """
    layer = (ConvTranspose if transposed else Conv)(
        kernel.shape[-2] * options.get("feature_group_count", 1),
        kernel.shape[-1],
        kernel.shape[:-2],
        use_bias=bias is not None,
        kernel_init=lambda *_: jnp.asarray(kernel),
        bias_init=lambda *_: jnp.asarray(bias),
        rngs=nnx.Rngs(0),
        **options,
    )
    return layer(x)


def rms_norm_with(gain: jax.Array, *, epsilon: float = 0.0, silu: bool = False) -> RMSNorm:
    """Returns an `RMSNorm` with this gain, for a `Block` that keeps the gain under a name and a shape of its own.

    Examples:
        >>> nn.rms_norm_with(jnp.full((2, 1, 1), 4.0))(jnp.ones((1, 1, 1, 2))).round().ravel().tolist()
        [4.0, 4.0]
    """
    norm = RMSNorm(gain.size, epsilon=epsilon, silu=silu)
    norm.scale = nnx.Param(gain.ravel())
    return norm


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, *, num_heads: int = 1, over: str = "frame", causal: bool = False
) -> jax.Array:
    """Computes scaled dot-product attention among the positions of images or videos of one shape.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        num_heads: Each head takes a run of channels, as in `torch.nn.MultiheadAttention`.
        over: What a position sees: its own "frame", its own pixel through "time", or the whole "clip".
        causal: Whether later frames are hidden from it.

    Examples:
        >>> x = jnp.ones((1, 3, 6, 4, 8))
        >>> nn.attend(x, x, x, num_heads=2, over="time", causal=True).shape
        (1, 3, 6, 4, 8)
    """
    if over not in ("frame", "time", "clip"):
        raise ValueError(f"over={over!r} is unknown; choose 'frame', 'time' or 'clip'.")
    if not q.shape == k.shape == v.shape or num_heads < 1 or q.shape[-1] % num_heads:
        raise ValueError(f"attend needs one shape with {num_heads} heads, but got {q.shape}, {k.shape} and {v.shape}.")
    layer = TemporalAttention(num_heads, causal=causal) if over == "time" else FrameAttention(num_heads, over, causal)
    return layer(jnp.concatenate([q, k, v], -1))


class FrameAttention(Layer):
    def __init__(self, num_heads: int, over: str, causal: bool) -> None:
        self.num_heads, self.spans_frames, self.causal = num_heads, over == "clip", causal

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        check_streams(self, step)
        q, k, v = jnp.split(x, 3, -1)
        # Queries that come after the last frame see all of them.
        start = 0 if self.causal else x.shape[TIME]
        return frame_attention(q, k, v, self.num_heads, causal=self.spans_frames, start=start), None

    def _stream_refusal(self) -> str | None:
        return "it attends over the whole clip. Give it the whole clip" if self.spans_frames else None


def rotary_attention(q: jax.Array, k: jax.Array, v: jax.Array, angles: jax.Array, *, epsilon: float) -> jax.Array:
    """Computes attention among tokens, after an RMS norm without a gain and a rotary embedding of `q` and `k`.

    In half precision from compute capability 8.0, with heads of 16, 32 or 64 channels, all of that runs in Triton.

    Args:
        q: The queries, (batch, tokens, heads, channels).
        k: The keys, of the same shape.
        v: The values, of the same shape.
        angles: (tokens, n) or (batch, tokens, n), in radians. Channel `i` of each head turns with channel `n + i`, as
            with `rotate_half`, and those from `2 * n` on stay.
        epsilon: What the norm adds to a head's mean square.

    Examples:
        >>> x = jnp.ones((1, 5, 2, 16))
        >>> nn.rotary_attention(x, x, x, jnp.zeros((5, 6)), epsilon=1e-5).shape
        (1, 5, 2, 16)
    """
    if not q.shape == k.shape == v.shape or q.ndim != 4 or not q.size:
        raise ValueError(
            f"rotary_attention needs one shape (batch, tokens, heads, channels), with no size of 0, but got {q.shape}, "
            f"{k.shape} and {v.shape}."
        )
    if not (isinstance(epsilon, numbers.Real) and float(epsilon) >= 0):
        raise ValueError(f"epsilon={epsilon!r} must be a number, at least 0. PyTorch's None means 2**-23 in float32.")
    if jnp.iscomplexobj(angles := jnp.asarray(angles)):
        raise ValueError(f"angles must be real, but got {angles.dtype}. For complex rotations, pass jnp.angle(angles).")
    angles = angles[0] if angles.ndim == 3 and len(angles) == 1 else angles
    if angles.shape[:-1] not in (q.shape[1:2], q.shape[:2]) or not 0 < 2 * angles.shape[-1] <= q.shape[3]:
        raise ValueError(
            f"For queries of {q.shape}, angles must be (tokens, n) or (batch, tokens, n) with n from 1 to "
            f"{q.shape[3] // 2}, but got {angles.shape}."
        )
    if not has_settings() and Placement.find(None, None, (q, k, v)).mesh is not None:
        return shard(functools.partial(rotary_attention, epsilon=epsilon))(q, k, v, angles)
    angles = jnp.asarray(angles, jnp.promote_types(angles.dtype, jnp.float32))
    q, k, v = (jnp.asarray(x, jnp.result_type(q, k, v, float))[:, None] for x in (q, k, v))
    with splitting_tokens():
        return token_attention(q, k, v, Rotary(jnp.cos(angles), jnp.sin(angles)), q.shape[2], epsilon)[:, 0]


def resize(x: jax.Array, size: Sequence[int], method: str = "linear", *, align_corners: bool = False) -> jax.Array:
    """Applies `Resize` so that the result has this `size`: (height, width) or (time, height, width).

    Examples:
        >>> nn.resize(jnp.ones((1, 6, 4, 3)), (7, 9)).shape
        (1, 7, 9, 3)
    """
    factors = [new / old for new, old in zip(size, x.shape[-1 - len(size) : -1], strict=True)]
    return _ResizeTo(factors, method, align_corners=align_corners)(x)


class _ResizeTo(Resize):
    def _results(self, x: jax.Array, dimension: int) -> range:
        return range(round(x.shape[dimension] * self.factors[dimension - TIME]))
