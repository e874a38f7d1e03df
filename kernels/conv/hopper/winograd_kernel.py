"""Winograd's products and their output transform in one Hopper kernel, so that no product goes to memory.

Registers hold two of a tile's products and shared memory two more. That is enough for the six of F(4, 3), since the
products at 0 and at infinity each belong to one frame alone, and can be accumulated on top of it afterwards::

    products 1, 2   ->  shared memory, in float16
    products 3, 4   ->  registers; the four give frames 1 and 2, and most of frames 0 and 3
    products 0, 5   ->  on top of frames 0 and 3

F(2, 3) skips the first line. TMA adds the result to the residual, in place.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxvae.compilation.in_place import can_update_in_place, fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.hopper import wgmma
from jaxvae.kernels.conv.hopper.pipeline import CONSUMERS, Filters, LoadCounts, Pipeline, Rings, Tile
from jaxvae.kernels.conv.hopper.registers import per_channel, zeros
from jaxvae.kernels.conv.problem import Operands, finish

_STRIP = 32
"""The channels that are transformed and stored at a time."""
_HEADROOM = 8
"""The divisor of a frame that waits in float16, since the inner products can add up to 7.4 times their bound."""

_Pair = tuple[jax.Array, jax.Array]
"""The two products that the registers hold: one in float16, and one in float32."""


@dataclasses.dataclass(frozen=True)
class WinogradKernel(Pipeline):
    frames: int
    """The result's frames, which need not fill the last tile."""

    def pack(self, kernel: jax.Array, packed: winograd.Packed) -> Filters:
        return self.lay_out(kernel, packed.output_scale, packed.bias)

    def rescaled(self, filters: Filters, output_scale: jax.Array) -> Filters:
        return filters._replace(vectors=filters.vectors.at[:, 0].set(output_scale.reshape(-1, self.tiles.channels)))

    def __call__(self, operands: Operands, filters: Filters, dtype: DTypeLike) -> jax.Array:
        """Returns the result, from `operands` that are all transformed except for the residual."""
        batch, _, height, width = self.conv.positions
        shape = (batch, self.frames, height, width, self.conv.out_channels)
        residual, operands = operands.residual, operands._replace(residual=None)
        adds = residual is not None and can_update_in_place(residual)
        # The kernel is told as it runs whether to add or to overwrite, so that a block's two layers can share it.
        filters = filters._replace(extra=jnp.full(1, adds, jnp.int32))
        y = self._write(operands, filters, residual if adds else lax.empty(shape, dtype))
        return y if adds else finish(y, None, residual, dtype)

    @exported_kernel
    @fenced
    def _write(self, operands: Operands, filters: Filters, start: jax.Array) -> jax.Array:
        out, count = jax.new_ref(start), (CONSUMERS, 2, self.tiles.channels // _STRIP)
        staging = self.staging(count, self.half[0] // wgmma.WINDOW, _STRIP, start.dtype)
        self.launch("winograd_conv", operands, filters, [out], staging)
        return jax.freeze(out)

    def produce(self, tile: Tile, rings: Rings, operands: Any, filters: Any) -> None:
        @pl.loop(0, self.conv.banks)
        def _(turn: jax.Array) -> None:
            bank = jnp.where(turn < self._m, turn + 1, (turn - self._m) * (self._m + 1))
            frame = tile.frame * self.conv.banks + bank
            self.load_convolution(tile, frame, bank, self._loads_before(tile, turn), rings, operands, filters)

    def consume(self, tile: Tile, rings: Rings, operands: Any, filters: Any, outputs: Any, staging: Any) -> None:
        m, nothing = self._m, zeros(plgpu.Layout.WGMMA, self.half)
        output = _Output(
            tile, self.corner(), rings.vectors.buffer(tile.done), filters.extra[0] != 0, *staging, *outputs
        )

        def send(slot: Any, frame: Any) -> None:
            frame += tile.frame * m
            output.send(slot, frame, frame < self.frames if self.frames % m else None)

        def add_product(sums: jax.Array, turn: jax.Array) -> jax.Array:
            sums = self.convolve(sums, tile, self._loads_before(tile, turn), rings)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return sums

        def inner(turn: jax.Array, held: _Pair) -> _Pair:
            earlier = wgmma.pin(held[1].astype(jnp.float16))
            product = add_product(nothing, turn)
            if m > 2:
                pl.when(turn < 2)(lambda: output.put_aside(turn, product))
            return earlier, product

        def combine(strip: jax.Array, queue: list[_Pair]) -> list[_Pair]:
            # Registers cannot be indexed, so the strips move up. Unrolled, this spills and is slow to compile.
            products = [*(output.take_back(slot, strip) for slot in range(m - 2)), *queue[0]]
            first, *middle, last = _interpolate([product.astype(jnp.float32) for product in products])
            for slot, y in enumerate(middle):
                output.finish(slot, strip, y)
            return [*queue[1:], ((last * (1 / _HEADROOM)).astype(jnp.float16), first)]

        def outer(end: jax.Array, frame: jax.Array) -> jax.Array:
            for strip, y in enumerate(_strips(add_product(frame, m + end))):
                output.finish(end, strip, y)
            send(end, end * (m - 1))
            return wgmma.pin(last).astype(jnp.float32) * _HEADROOM

        held = lax.fori_loop(0, m, inner, (nothing.astype(jnp.float16), nothing))
        queue = list(zip(*map(_strips, held), strict=True))
        queue = lax.fori_loop(0, len(queue), combine, queue)
        if m > 2:
            pl.loop(0, 2)(lambda slot: send(slot, 1 + slot))
        last, first = (jnp.concatenate(strips, 1) for strips in zip(*queue, strict=True))
        lax.fori_loop(0, 2, outer, first)

    @property
    def _m(self) -> int:
        return self.conv.banks - 2

    def _loads_before(self, tile: Tile, turn: jax.Array) -> LoadCounts:
        return LoadCounts(0, 0).plus(self.convolution, tile.done * self.conv.banks + turn)


class _Output(NamedTuple):
    """A consumer's two buffers in shared memory, through which it stores its results."""

    tile: Tile
    corner: tuple[Any, Any]
    vectors: Any
    adds: jax.Array
    box: Any
    matrix: Any
    out: Any

    def put_aside(self, slot: Any, product: jax.Array) -> None:
        for strip, y in enumerate(_strips(product)):
            self.matrix[self._at(slot, strip)] = lax.bitcast_convert_type(y.astype(jnp.float16), self.matrix.dtype)

    def take_back(self, slot: int, strip: Any) -> jax.Array:
        load: Any = plgpu.load
        bits = load(self.matrix.at[self._at(slot, strip)], layout=plgpu.Layout.WGMMA)
        return lax.bitcast_convert_type(bits, jnp.float16)

    def finish(self, slot: Any, strip: Any, y: jax.Array) -> None:
        vectors = (self.vectors.at[i, pl.ds(pl.multiple_of(strip * _STRIP, _STRIP), _STRIP)] for i in range(2))
        scale, bias = (per_channel(plgpu.Layout.WGMMA, vector, y.shape) for vector in vectors)
        self.matrix[self._at(slot, strip)] = (y * scale + bias).astype(self.matrix.dtype)

    def send(self, slot: Any, frame: Any, exists: Any) -> None:
        tile, (strips, *shape) = self.tile, self.box.shape[2:]
        plgpu.commit_smem()

        @pl.loop(0, strips if exists is None else jnp.where(exists, strips, 0))
        def _(strip: jax.Array) -> None:
            starts = tile.row + self.corner[0], tile.column + self.corner[1], (tile.block * strips + strip) * _STRIP
            ends = self.box.at[self._at(slot, strip)], self.out.at[(tile.sample, frame, *map(pl.ds, starts, shape))]
            copy = functools.partial(plgpu.copy_smem_to_gmem, *ends, commit_group=False)
            pl.when(self.adds)(lambda: copy(reduction_op="add"))
            pl.when(jnp.logical_not(self.adds))(copy)

        plgpu.commit_smem_to_gmem_group()

    def _at(self, slot: Any, strip: Any) -> tuple[Any, ...]:
        return lax.axis_index("warpgroup"), slot, strip


def _strips(y: jax.Array) -> list[jax.Array]:
    return [y[:, first : first + _STRIP] for first in range(0, y.shape[1], _STRIP)]


def _interpolate(products: list[jax.Array]) -> list[jax.Array]:
    """Returns what the inner products give to each frame. Their points are opposite pairs, which halves the work."""
    pairs = list(zip(products[::2], products[1::2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    weights = winograd.transforms(len(products)).outputs[:, 1:-1:2]
    return [winograd.combine(weights[i : i + 1], by_parity[i % 2])[0] for i in range(len(products))]
