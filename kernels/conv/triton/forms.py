"""What is compiled into the Triton passes. Everything else, sizes included, they are told as they run."""

import dataclasses
import functools

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.norm import Norm

Matrix = tuple[tuple[float, ...], ...]

_THREADS_PER_WARP = 32
_ELEMENTS_PER_LOAD = 8


@dataclasses.dataclass(frozen=True)
class Form:
    """A program holds a block of (pixels, channels) of one frame at a time."""

    channels: int
    m: int
    """Frames in a tile of Winograd's; 0 without it."""

    @property
    def block_channels(self) -> int:
        """Triton's blocks are powers of two."""
        return 1 << (self.channels - 1).bit_length()

    @property
    def warps(self) -> int:
        return min(16, max(4, self.block_channels // (_THREADS_PER_WARP * _ELEMENTS_PER_LOAD)))

    @property
    def block_pixels(self) -> int:
        """A thread makes one wide load for each of a tile's frames, or else two, to keep the memory busy."""
        loads = 1 if self.m else 2
        return max(1, loads * self.warps * _THREADS_PER_WARP * _ELEMENTS_PER_LOAD // self.block_channels)

    @property
    def parts(self) -> int:
        """Products of a tile."""
        return self.m + 2 if self.m else 1

    @property
    def input_transform(self) -> Matrix:
        return _matrices(self.m)[0]

    @property
    def output_transform(self) -> Matrix:
        return _matrices(self.m)[1]


@dataclasses.dataclass(frozen=True)
class InputForm(Form):
    remembered: int = 0
    """Frames of history."""
    updates_history: bool = False
    stacked: int = 1
    """Without Winograd: how many consecutive frames go side by side into the channels of each output frame."""
    interleaves: bool = False
    """With Winograd: a tile's inputs are consecutive frames of one video."""
    halos: tuple[int, int] = (0, 0)
    border: str | None = None
    """If there is one, it is made in this mode from the picture, and the last frame is repeated as needed."""
    combines: bool = False
    """The input is the previous convolution's products."""
    rms: Norm | None = None
    scales: bool = False
    shifts: bool = False
    """By a scale and a shift for each sample; without a shift, the scale is the same for all."""
    guided: bool = False
    silu: bool = False

    @property
    def replicates(self) -> bool:
        return self.border == "replicate"

    @property
    def reflects(self) -> bool:
        return self.border == "reflect"

    @property
    def repeats_last_frame(self) -> bool:
        return self.border is not None


@dataclasses.dataclass(frozen=True)
class OutputForm(Form):
    upsample: bool = False
    measures: bool = False
    """Also write each program's sums, sums of squares and peaks."""


@dataclasses.dataclass(frozen=True)
class MomentsForm:
    """A program keeps so many `loads` of (pixels, a slice of the channels) in flight.

    It has one warp, because gathering the sums of several takes longer than reading a small layer.
    """

    block_pixels: int = 2
    block_channels: int = 128
    loads: int = 16
    warps: int = 1


@dataclasses.dataclass(frozen=True)
class TileForm:
    """For Winograd over two axes. A program holds a slice of the channels of a tile that is four columns wide."""

    m: int
    """Lines in a tile."""
    vector: int = 4
    """Channels of a thread."""
    warps: int = 1

    @property
    def block_channels(self) -> int:
        return self.vector * _THREADS_PER_WARP * self.warps

    @property
    def input_transform(self) -> Matrix:
        return _matrices(self.m)[0]

    @property
    def output_transform(self) -> Matrix:
        return _matrices(self.m)[1]

    @property
    def across_inputs(self) -> Matrix:
        return _matrices(4)[0]

    @property
    def across_outputs(self) -> Matrix:
        return _matrices(4)[1]


@dataclasses.dataclass(frozen=True)
class TransformForm(TileForm):
    norms: bool = False
    """Each position is multiplied by a factor of its own."""
    guided: bool = False
    silu: bool = False


@dataclasses.dataclass(frozen=True)
class DirectForm:
    """A program multiplies (pixels, depth) by (depth, channels), with so many `stages` of loads in flight."""

    block_pixels: int = 128
    block_channels: int = 128
    depth: int = 32
    stages: int = 4
    warps: int = 4
    rectifies: bool = False


RECTIFYING = DirectForm(block_channels=64, depth=64, stages=3, rectifies=True)
"""For up to 64 channels, with a ReLU."""


@functools.cache
def _matrices(m: int) -> tuple[Matrix, Matrix]:
    if not m:
        return ((1.0,),), ((1.0,),)
    transforms = winograd.transforms(m)
    return tuple(map(tuple, transforms.inputs.tolist())), tuple(map(tuple, transforms.outputs.tolist()))
