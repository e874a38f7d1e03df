"""A transformer inside a model of videos. Its tokens lie along the height, as (batch, 1, tokens, 1, channels)."""

import contextlib
import math

import jax
from jaxtyping import Array, Float

from jaxvae.kernels.attention.heads import attend_by_heads
from jaxvae.parallel.collectives._all_to_all import all_to_all
from jaxvae.parallel.mesh import BATCH, HEIGHT, TIME, WIDTH, Layout, settings, using
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding

TokenHeads = Float[Array, "batch 1 tokens heads channels"]


def splitting_tokens() -> contextlib.AbstractContextManager[None]:
    """For a while, all the devices that shared a sample's time, height and width share its tokens."""
    axes, counts = settings().layout.axes, settings().layout.counts
    names = tuple(name for names in axes[TIME:] for name in names)
    return using(layout=Layout((axes[BATCH], (), names, ()), (counts[BATCH], 1, math.prod(counts[TIME:]), 1)))


def token_attention(q: TokenHeads, k: TokenHeads, v: TokenHeads) -> TokenHeads:
    """Under `splitting_tokens`. Each device trades its share of the tokens for a share of the heads, and back."""
    names, target = settings().layout.axes[HEIGHT], settings().target
    tokens, heads = q.shape[HEIGHT], q.shape[WIDTH]

    def local(blocks: tuple[jax.Array, ...], _: None) -> jax.Array:
        own = [all_to_all(x, names, split_axis=WIDTH, concat_axis=HEIGHT, concat_size=tokens)[:, 0] for x in blocks]
        y = attend_by_heads(own[0], own[1], own[2], target)[:, None]
        return all_to_all(y, names, split_axis=HEIGHT, concat_axis=WIDTH, concat_size=heads)

    return strip_padding(per_device(local, (pad_to_blocks(q), pad_to_blocks(k), pad_to_blocks(v))), q.shape)
