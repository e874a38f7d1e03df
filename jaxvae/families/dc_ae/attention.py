"""DC-AE's multiscale linear attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae import nn
from jaxvae.kernels.linear_attention import LinearAttention, Scale
from jaxvae.parallel.mesh import HEIGHT, WIDTH, settings
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding


class MultiscaleAttention(nn.Layer):
    """Attention with `relu(q) . relu(k)` for a score, over the whole picture, at several scales side by side.

    Without a softmax, keys and values can be summed over all positions before they meet a query. On a mesh that sum is
    the only traffic. diffusers forms the scores of a small picture instead, which differs only in rounding.
    """

    def __init__(self, width: int, head_width: int, scales: Sequence[int], rngs: nnx.Rngs) -> None:
        inner = width // head_width * head_width
        self.head_width, self.out_features = head_width, inner * (1 + len(scales))
        self.to_q, self.to_k, self.to_v = (nn.Conv(width, inner, (1, 1), use_bias=False, rngs=rngs) for _ in range(3))
        self.to_qkv_multiscale = nnx.List(_Blur(3 * inner, size, head_width, rngs) for size in scales)

    def advance(self, x: nn.Video, state: nn.State, step: nn.Step) -> tuple[nn.NewVideo, nn.State]:
        projections = self.to_q, self.to_k, self.to_v
        if all(map(_is_only_its_kernel, projections)):
            joined = nn.convolve(x, jnp.concatenate([conv.kernel[...] for conv in projections], -1))
        else:
            joined = jnp.concatenate([projection(x) for projection in projections], -1)
        scales = [Scale(joined), *(blur(joined) for blur in self.to_qkv_multiscale)]
        videos, mixings = [pad_to_blocks(scale.x) for scale in scales], [scale.mixing for scale in scales]
        now = settings()
        attention = LinearAttention.of(
            joined, self.head_width, now.target, now.implementation, scaled=now.scales_to_float16
        )

        def summarize(videos: list[jax.Array], mixings: list[jax.Array | None]) -> list[jax.Array]:
            return [attention.summarize(scale) for scale in map(Scale, videos, mixings)]

        def attend(blocks: tuple[list[jax.Array], list[jax.Array]], mixings: list[jax.Array | None]) -> jax.Array:
            return attention.attend(list(map(Scale, blocks[0], mixings)), blocks[1])

        shares = per_device(summarize, videos, mixings)
        summaries = [jnp.broadcast_to(share.sum((HEIGHT, WIDTH), keepdims=True), share.shape) for share in shares]
        return strip_padding(per_device(attend, (videos, summaries), mixings), x.shape), None


class _Blur(nnx.Module):
    """The two convolutions that make a coarser scale. The attention applies the second as it reads."""

    def __init__(self, width: int, size: int, head_width: int, rngs: nnx.Rngs) -> None:
        self.proj_in = nn.Conv(width, width, (size, size), feature_group_count=width, use_bias=False, rngs=rngs)
        self.proj_out = nn.Conv(
            width, width, (1, 1), feature_group_count=width // head_width, use_bias=False, rngs=rngs
        )

    def __call__(self, x: nn.Video) -> Scale:
        y = self.proj_in(x)
        if _is_only_its_kernel(self.proj_out):
            return Scale(y, self.proj_out.kernel[0, 0].astype(y.dtype))
        return Scale(self.proj_out(y))


def _is_only_its_kernel(layer: nn.Conv) -> bool:
    """Returns False for a layer that a user has put in a projection's place, such as LoRA, which may do more."""
    return type(layer) is nn.Conv and layer.bias is None and layer.kernel_size == (1, 1)
