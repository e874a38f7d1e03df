"""What is compiled into the backward kernels. Sizes, taps and strides they are told as they run."""

import dataclasses
import math

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.triton.forms import Form, Matrix
from jaxvae.kernels.norm import Norm

OCTET = 8
"""Channels in one load of 16 bytes. Kernels count channels in these, which tells Triton that loads are aligned."""


@dataclasses.dataclass(frozen=True)
class NormForm(Form):
    rms: Norm | None = None

    @property
    def transposed_input_transform(self) -> Matrix:
        return tuple(zip(*self.input_transform, strict=True))


@dataclasses.dataclass(frozen=True)
class SpreadForm:
    m: int
    block: int = 1024
    warps: int = 4

    @property
    def transform(self) -> Matrix:
        return tuple(zip(*Form(1, self.m).output_transform, strict=True))


@dataclasses.dataclass(frozen=True)
class ProductForm:
    """A program multiplies (rows, depth) by (depth, columns) in each step of its loop."""

    rows: int = 128
    wide: int = 128
    narrow: int = 0
    """Triton's blocks are powers of two, so the columns may come as two blocks: 288 is 256 and 32."""
    depth: int = 32
    warps: int = 4
    stages: int = 4
    """Steps whose loads are in flight."""
    resident: int = 2
    """Programs that a multiprocessor holds at once."""

    @property
    def columns(self) -> int:
        return self.wide + self.narrow

    def tiles(self, rows: int, columns: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(columns / self.columns)


_DEEP = ProductForm(depth=64, stages=3)
"""Half as many steps. Two programs of it need Hopper's shared memory."""


def for_input_gradient(target: Target, depth: int) -> ProductForm:
    return _DEEP if target.architecture == "Hopper" and depth % _DEEP.depth == 0 else ProductForm()


def for_kernel_gradient(target: Target, columns: int) -> ProductForm:
    if target.architecture != "Hopper":
        return ProductForm(warps=8 if target.architecture == "Blackwell" else 4)  # There, four run out of registers.
    if columns == 288:  # Three taps of 96 channels, which would leave a quarter of the usual tiles empty.
        return ProductForm(128, 256, 32, depth=64, warps=8, resident=1)
    return _DEEP
