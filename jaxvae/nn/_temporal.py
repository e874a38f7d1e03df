"""Layers that work along time alone, and treat every pixel apart."""

from typing import Any

import jax
import jax.numpy as jnp
from einops.array_api import rearrange
from flax import nnx

from jaxvae.kernels.attention import attention
from jaxvae.nn._attention import _KeyValueCache
from jaxvae.nn._conv import Conv
from jaxvae.nn._geometry import check_streams
from jaxvae.nn._layer import Layer, NewVideo, NotStreamable, State, Step, Video, is_whole
from jaxvae.parallel.mesh import TIME, constrain, settings
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding


class TemporalConv(Conv):
    """A 1-D convolution along a video's time, which takes the weights of `torch.nn.Conv1d`.

    The arguments are those of `Conv`, each for time alone, except for this.

    Args:
        padding: "SAME", "VALID", one number, a pair (before, after), or "CAUSAL", which puts it all in front.

    Examples:
        >>> nn.TemporalConv(3, 8, 3, padding="CAUSAL", rngs=nnx.Rngs(0))(jnp.ones((1, 5, 6, 4, 3))).shape
        (1, 5, 6, 4, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        strides: int = 1,
        *,
        padding: str | int | tuple[int, int] = "SAME",
        kernel_dilation: int = 1,
        padding_mode: str = "zeros",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        time: Any = ((kernel_size - 1) * kernel_dilation, 0) if padding == "CAUSAL" else padding
        super().__init__(
            in_features,
            out_features,
            (kernel_size, 1, 1),
            (strides, 1, 1),
            padding=(time, 0, 0),
            kernel_dilation=(kernel_dilation, 1, 1),
            padding_mode=(padding_mode, "zeros", "zeros"),
            rngs=rngs,
            **options,
        )


class TemporalAttention(Layer):
    """Attends from each pixel to the same pixel of other frames. It has no weights.

    Its input holds the queries, keys and values side by side along the channels, as one projection gives them.

    Args:
        num_heads: Each head takes a run of channels, as in `torch.nn.MultiheadAttention`.
        causal: Whether a frame sees no later one. The layer then streams, given `max_frames`.

    Examples:
        >>> nn.TemporalAttention(2, causal=True)(jnp.ones((1, 5, 6, 4, 3 * 8))).shape
        (1, 5, 6, 4, 8)
    """

    def __init__(self, num_heads: int = 1, *, causal: bool = False) -> None:
        self.num_heads, self.causal = num_heads, causal

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        if self.num_heads < 1 or x.shape[-1] % (3 * self.num_heads):
            raise ValueError(f"TemporalAttention needs 3 times {self.num_heads} heads of channels, but got {x.shape}.")
        q, k, v = jnp.split(x, 3, -1)
        if is_whole(step):
            return self._attend(q, k, v, jnp.int32(0)), None
        check_streams(self, step)
        if step.max_frames is None:
            raise NotStreamable(
                "Causal TemporalAttention remembers every frame, so it needs the whole clip in one call, or "
                "jaxvae.stream with max_frames."
            )
        if not x.shape[TIME]:
            return q, state
        past = _KeyValueCache(*state) if state else _KeyValueCache.empty(k, step.max_frames)
        now = past.extended(k, v)
        y = self._attend(q, now.keys, now.values, past.frames)
        # Under `jit` nothing can raise on too many frames, so the result is NaN instead of wrong.
        return jnp.where(now.frames <= step.max_frames, y, jnp.nan), tuple(now)

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array) -> jax.Array:
        names, frames = settings().layout.axes[TIME], k.shape[TIME]

        def local(blocks: tuple[jax.Array, ...], start: jax.Array) -> jax.Array:
            q, k, v = blocks
            if names:
                k, v = (jax.lax.all_gather(x, names, axis=TIME, tiled=True)[:, :frames] for x in (k, v))
                start += jax.lax.axis_index(names) * q.shape[TIME]
            flat = [rearrange(x, "b t h w (n c) -> (b h w n) t c", n=self.num_heads) for x in (q, k, v)]
            numbers = (start + jnp.arange(q.shape[TIME]), jnp.arange(frames)) if self.causal else (None, None)
            # As one sample each, the pixels are taken all at once and not in a loop.
            y = jax.vmap(lambda *one: attention(one[0][None], one[1][None], one[2][None], *numbers)[0])(*flat)
            return rearrange(y, "(b h w n) t c -> b t h w (n c)", b=len(q), h=q.shape[2], w=q.shape[3])

        return constrain(strip_padding(per_device(local, tuple(map(pad_to_blocks, (q, k, v))), start), q.shape))

    def _stream_refusal(self) -> str | None:
        return None if self.causal else "each frame sees the later ones. Give it the whole clip"
