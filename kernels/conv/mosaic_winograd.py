"""Winograd's products and their output transform in one Hopper kernel, so that no product goes to memory.

Registers hold two of a tile's products and shared memory two more. That is enough for the six of F(4, 3), since the
products at 0 and at infinity each belong to one frame alone, and can be accumulated on top of it afterwards::

    products 1, 2   ->  shared memory, in float16
    products 3, 4   ->  registers; the four give frames 1 and 2, and most of frames 0 and 3
    products 0, 5   ->  on top of frames 0 and 3

F(2, 3) skips the first line. The copy engine adds the result to the residual, in place.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels._autodiff import can_update_in_place
from jaxvae.kernels._store import stored
from jaxvae.kernels.conv import mosaic_wgmma as wgmma
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.mosaic_pipeline import MULTIPLIERS, Pipeline, Progress, Rings, Tile
from jaxvae.kernels.conv.mosaic_registers import per_channel, zeros
from jaxvae.kernels.conv.problem import Operands, finish

_STRIP = 32
"""Channels that are transformed and stored at a time."""
_HEADROOM = 8
"""A frame waits in float16, divided by this: the inner products can add up to 7.4 times their bound."""


class Filters(NamedTuple):
    kernel: jax.Array
    scale: jax.Array
    bias: jax.Array


@dataclasses.dataclass(frozen=True)
class Kernel(Pipeline):
    def pack(self, packed: winograd.Packed) -> Filters:
        vectors = (v.reshape(-1, _STRIP) for v in (packed.output_scale, packed.bias))
        return Filters(self.lay_out(packed.filters[:, None]), *vectors)

    def __call__(self, operands: Operands, filters: Filters, dtype: Any) -> jax.Array:
        """`operands` are transformed, apart from the residual. Layers with and without one share a kernel."""
        batch, products, height, width = self.job.positions
        shape = (batch, products // self.job.banks * self._m, height, width, self.job.out_channels)
        residual, operands = operands.residual, operands._replace(residual=None)
        if residual is not None and can_update_in_place(residual):
            return self._write(operands, filters, jnp.ones(1, jnp.int32), residual)
        y = self._write(operands, filters, jnp.zeros(1, jnp.int32), lax.empty(shape, dtype))
        return finish(y, None, residual, dtype)

    @stored
    def _write(self, operands: Operands, filters: Filters, adds: jax.Array, start: jax.Array) -> jax.Array:
        out = jax.new_ref(start)

        def work(tile: Tile, done: jax.Array, rings: Rings, inputs: Any, _: Any, staging: Any) -> None:
            self._work(tile, done, rings, _Output(self, tile, *inputs[1:], *staging, out))

        count = (MULTIPLIERS, 2, self.tiles.channels // _STRIP)
        staging = self.staging(count, self.half[0] // wgmma.WINDOW, _STRIP, start.dtype)
        self.launch("winograd_conv", self._feed, work, (operands, filters, adds), [], staging)
        return jax.freeze(out)

    @property
    def _m(self) -> int:
        return self.job.banks - 2

    def _begun(self, done: jax.Array, turn: jax.Array) -> Progress:
        return Progress(0, 0).plus(self.convolution, done * self.job.banks + turn)

    def _feed(self, tile: Tile, done: jax.Array, rings: Rings, inputs: Any) -> None:
        @pl.loop(0, self.job.banks)
        def _(turn: jax.Array) -> None:
            bank = jnp.where(turn < self._m, turn + 1, (turn - self._m) * (self._m + 1))
            frame = tile.frame * self.job.banks + bank
            self.load_convolution(tile, frame, bank, self._begun(done, turn), rings, inputs[0], inputs[1].kernel)

    def _work(self, tile: Tile, done: jax.Array, rings: Rings, output: "_Output") -> None:
        m, nothing = self._m, zeros(plgpu.Layout.WGMMA, self.half)

        def inner(turn: jax.Array, held: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            earlier = wgmma.pin(held[1].astype(jnp.float16))
            product = self.convolve(nothing, tile, self._begun(done, turn), rings)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            if m > 2:
                pl.when(turn < 2)(lambda: output.put_aside(turn, product))
            return earlier, product

        def outer(end: jax.Array, frame: jax.Array) -> jax.Array:
            frame = self.convolve(frame, tile, self._begun(done, m + end), rings)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for strip, y in enumerate(_strips(frame)):
                output.finish(end, strip, y)
            output.send(end, tile.frame * m + end * (m - 1))
            return wgmma.pin(waiting).astype(jnp.float32) * _HEADROOM

        held, firsts, lasts = lax.fori_loop(0, m, inner, (nothing.astype(jnp.float16), nothing)), [], []
        for strip, products in enumerate(zip(*map(_strips, held), strict=True)):
            products = (*(output.take_back(i, strip) for i in range(m - 2)), *products)
            first, *middle, last = _interpolate([p.astype(jnp.float32) for p in products])
            # If the compiler put these off, it would have to keep all four products.
            firsts.append(wgmma.pin(first))
            lasts.append(wgmma.pin((last * (1 / _HEADROOM)).astype(jnp.float16)))
            for slot, y in enumerate(middle):
                output.finish(slot, strip, y)
        if m > 2:
            pl.loop(0, 2)(lambda slot: output.send(slot, tile.frame * m + 1 + slot))
        waiting = jnp.concatenate(lasts, 1)
        lax.fori_loop(0, 2, outer, jnp.concatenate(firsts, 1))


class _Output(NamedTuple):
    """A warpgroup's two buffers in shared memory, and the way out of them."""

    kernel: Kernel
    tile: Tile
    filters: Any
    adds: Any
    box: Any
    matrix: Any
    out: Any

    def put_aside(self, slot: Any, product: jax.Array) -> None:
        for strip, y in enumerate(_strips(product)):
            self.matrix[self._at(slot, strip)] = lax.bitcast_convert_type(y.astype(jnp.float16), self.matrix.dtype)

    def take_back(self, slot: int, strip: int) -> jax.Array:
        load: Any = plgpu.load
        bits = load(self.matrix.at[self._at(slot, strip)], layout=plgpu.Layout.WGMMA)
        return lax.bitcast_convert_type(bits, jnp.float16)

    def finish(self, slot: Any, strip: int, y: jax.Array) -> None:
        scale, bias = (per_channel(plgpu.Layout.WGMMA, v.at[self._number(strip)], y.shape) for v in self.filters[1:])
        self.matrix[self._at(slot, strip)] = (y * scale + bias).astype(self.matrix.dtype)

    def send(self, slot: Any, frame: Any) -> None:
        tile, (row, column), (strips, *shape) = self.tile, self.kernel.corner(), self.box.shape[2:]
        plgpu.commit_smem()

        @pl.loop(0, strips)
        def _(strip: jax.Array) -> None:
            starts = tile.row + row, tile.column + column, self._number(strip) * _STRIP
            ends = self.box.at[self._at(slot, strip)], self.out.at[(tile.sample, frame, *map(pl.ds, starts, shape))]
            pl.when(self.adds[0] == 0)(lambda: plgpu.copy_smem_to_gmem(*ends, commit_group=False))
            pl.when(self.adds[0] != 0)(lambda: plgpu.copy_smem_to_gmem(*ends, commit_group=False, reduction_op="add"))

        plgpu.commit_smem_to_gmem_group()

    def _at(self, slot: Any, strip: Any) -> tuple[Any, ...]:
        return lax.axis_index("warpgroup"), slot, strip

    def _number(self, strip: Any) -> Any:
        """Of a strip, among all the output channels."""
        return self.tile.block * self.box.shape[2] + strip


def _strips(y: jax.Array) -> list[jax.Array]:
    return [y[:, first : first + _STRIP] for first in range(0, y.shape[1], _STRIP)]


def _interpolate(products: list[jax.Array]) -> list[jax.Array]:
    """What the inner products give to each frame. Their points come in opposite pairs, which halves the work."""
    pairs = list(zip(products[::2], products[1::2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    weights = winograd.transforms(len(products)).outputs[:, 1:-1:2]
    return [winograd.combine(weights[i : i + 1], by_parity[i % 2])[0] for i in range(len(products))]
