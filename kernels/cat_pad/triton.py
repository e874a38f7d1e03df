"""The causal cat+pad through jax-triton, for NVIDIA GPUs without a copy engine. A program writes part of one row."""

import jax
import jax_triton
import triton
import triton.language as tl

from jaxvae.kernels.cat_pad.reference import Padding, padded_type

_BLOCK = 2048


@triton.jit
def causal_cat_pad(
    x_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    frames: tl.constexpr,
    cached: tl.constexpr,
    height: tl.constexpr,
    length: tl.constexpr,
    front: tl.constexpr,
    top: tl.constexpr,
    left: tl.constexpr,
    out_frames: tl.constexpr,
    out_height: tl.constexpr,
    out_length: tl.constexpr,
    block: tl.constexpr,
) -> None:
    parts = (out_length + block - 1) // block
    out_row = (tl.program_id(0) // parts).to(tl.int64)
    offsets = tl.program_id(0) % parts * block + tl.arange(0, block)
    sample = out_row // (out_frames * out_height)
    frame = out_row // out_height % out_frames - front
    row = out_row % out_height - top
    inside = (offsets >= left) & (offsets < left + length) & (row >= 0) & (row < height)
    if frame < 0:
        start = ((sample * cached + frame + cached) * height + row) * length - left
        values = tl.load(cache_ptr + start + offsets, inside & (frame >= -cached), other=0)
    else:
        start = ((sample * frames + frame) * height + row) * length - left
        values = tl.load(x_ptr + start + offsets, inside & (frame < frames), other=0)
    tl.store(out_ptr + out_row * out_length + offsets, values, offsets < out_length)


def cat_pad(x: jax.Array, cache: jax.Array | None, padding: Padding) -> jax.Array:
    out = padded_type(x, padding)
    batch, frames, height, width, channels = out.shape
    return jax_triton.triton_call(
        x,
        x if cache is None else cache,
        kernel=causal_cat_pad,
        out_shape=out,
        grid=(batch * frames * height * triton.cdiv(width * channels, _BLOCK),),
        frames=x.shape[1],
        cached=0 if cache is None else cache.shape[1],
        height=x.shape[2],
        length=x.shape[3] * channels,
        front=padding[0][0],
        top=padding[1][0],
        left=padding[2][0] * channels,
        out_frames=frames,
        out_height=height,
        out_length=width * channels,
        block=_BLOCK,
    )
