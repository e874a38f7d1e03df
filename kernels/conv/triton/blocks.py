"""Operations on a block of (pixels, channels) that the Triton kernels share. A grid's second axis is the sample."""

import dataclasses

import triton
import triton.language as tl

from jaxvae.kernels.conv import winograd

Matrix = tuple[tuple[float, ...], ...]

WARP = 32
"""The threads in a warp."""
VECTOR = 8
"""The channels in one load of 16 bytes. Kernels count channels in these, which tells Triton that loads are aligned."""


@dataclasses.dataclass(frozen=True)
class WinogradConfig:
    """The base of the kernels' configs, which hold all that is compiled in. Sizes are passed as a kernel runs."""

    m: int
    """The frames or lines in one of Winograd's tiles, or 0 without Winograd."""

    @property
    def input_transform(self) -> Matrix:
        return tuple(map(tuple, winograd.transforms(self.m).inputs.tolist())) if self.m else ((1.0,),)

    @property
    def output_transform(self) -> Matrix:
        return tuple(map(tuple, winograd.transforms(self.m).outputs.tolist())) if self.m else ((1.0,),)


@dataclasses.dataclass(frozen=True)
class PassConfig(WinogradConfig):
    """The config of a pass over memory, in which a program holds (pixels, channels) of one frame at a time."""

    channels: int

    @property
    def block_channels(self) -> int:
        """The channels rounded up to a power of two, as Triton's blocks must be."""
        return 1 << (self.channels - 1).bit_length()

    @property
    def warps(self) -> int:
        return min(16, max(4, self.block_channels // (WARP * VECTOR)))

    @property
    def block_pixels(self) -> int:
        """Enough pixels for each thread to make one wide load for each of a tile's frames, or else two."""
        loads = 1 if self.m else 2
        return max(1, loads * self.warps * WARP * VECTOR // self.block_channels)

    @property
    def parts(self) -> int:
        """The number of products in a tile."""
        return self.m + 2 if self.m else 1


@triton.jit
def frame_at(ref: tl.tensor, frame: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Points to a frame by a 64-bit offset, since a video may pass 2**31 elements, although a frame may not."""
    return ref + tl.cast(frame, tl.int64) * size


@triton.jit
def read(
    ref: tl.tensor, frame: tl.tensor, frames: tl.tensor, size: tl.tensor, offsets: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Loads a block of this sample's video of so many `frames`, in float32. Whatever lies outside it is zero."""
    start = frame_at(ref, tl.program_id(1) * frames + frame, size)
    return tl.load(start + offsets, inside & (frame >= 0) & (frame < frames), other=0).to(tl.float32)


@triton.jit
def per_channel(ref: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads a vector as a whole block. A single row would get a layout of its own, reached through shared memory."""
    return tl.load(ref + tl.broadcast_to(channel, inside.shape), inside, other=0)


@triton.jit
def combine(transform: tl.constexpr, row: tl.constexpr, blocks: tl.tuple) -> tl.tensor:
    """Computes one row of `transform @ blocks`. It starts from a term with no factor, which spares an instruction."""
    terms = ()  # type: tl.tuple
    for i in tl.static_range(len(transform[row])):
        if transform[row][i] == 1:
            terms = (blocks[i],) + terms  # noqa: RUF005
        elif transform[row][i] != 0:
            terms += (transform[row][i] * blocks[i],)
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    return total


@triton.jit
def silu(y: tl.tensor) -> tl.tensor:
    return tl.fdiv(y, 1 + tl.exp(-y))


@triton.jit
def silu_of_twice(half: tl.tensor) -> tl.tensor:
    """Computes `silu(2 * half)` with one special-function instruction, which is as exact as half precision."""
    return half + half * quick_tanh(half)


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def write_moments(refs: tl.tuple, moments: tl.tuple, place: tl.tensor, is_channel: tl.tensor) -> None:
    """Reduces the sums, the sums of squares and the peaks over a block's rows, and stores them."""
    tl.store(refs[0] + place, tl.sum(moments[0], 0, keep_dims=True), is_channel)
    tl.store(refs[1] + place, tl.sum(moments[1], 0, keep_dims=True), is_channel)
    tl.store(refs[2] + place, tl.max(moments[2], 0, keep_dims=True), is_channel)
