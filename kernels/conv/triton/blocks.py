"""What the Triton passes do with a block of (pixels, channels). The grid's second axis is the sample."""

import triton
import triton.language as tl


@triton.jit
def frame_at(ref: tl.tensor, frame: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A video may pass 2**31 elements, although a frame may not."""
    return ref + tl.cast(frame, tl.int64) * size


@triton.jit
def read(
    ref: tl.tensor, frame: tl.tensor, frames: tl.tensor, size: tl.tensor, offsets: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """In float32, from this sample's video of so many frames. Whatever lies outside it is zero."""
    start = frame_at(ref, tl.program_id(1) * frames + frame, size)
    return tl.load(start + offsets, inside & (frame >= 0) & (frame < frames), other=0).to(tl.float32)


@triton.jit
def per_channel(ref: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Read as a whole block. A single row would get a layout of its own, reached through shared memory."""
    return tl.load(ref + tl.broadcast_to(channel, inside.shape), inside, other=0)


@triton.jit
def combine(transform: tl.constexpr, row: tl.constexpr, blocks: tl.tuple) -> tl.tensor:
    """That row of `transform @ blocks`."""
    total = tl.zeros(blocks[0].shape, tl.float32)
    for i in tl.static_range(len(transform[row])):
        if transform[row][i] != 0:
            total += transform[row][i] * blocks[i]
    return total


@triton.jit
def silu(y: tl.tensor) -> tl.tensor:
    return tl.fdiv(y, 1 + tl.exp(-y))


@triton.jit
def silu_of_twice(half: tl.tensor) -> tl.tensor:
    """In one special-function step, which is as exact as half precision."""
    return half + half * quick_tanh(half)


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def write_moments(refs: tl.tuple, moments: tl.tuple, place: tl.tensor, is_channel: tl.tensor) -> None:
    """Gathers the sums, the sums of squares and the peaks of a block's rows."""
    tl.store(refs[0] + place, tl.sum(moments[0], 0, keep_dims=True), is_channel)
    tl.store(refs[1] + place, tl.sum(moments[1], 0, keep_dims=True), is_channel)
    tl.store(refs[2] + place, tl.max(moments[2], 0, keep_dims=True), is_channel)
