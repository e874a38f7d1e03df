"""Winograd's transforms for Hopper: a pass over memory before the products, and one after those not yet combined.

The first also applies the norm and updates the history in place; the second adds bias and residual. Both see a frame
as a list of pixels, give each pixel to a few lanes of a warp, and keep all of a tile's frames in registers.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.hopper.registers import PASS_PARAMS, load_as, normalize, per_channel
from jaxvae.kernels.in_place import fenced
from jaxvae.kernels.norm import Norm
from jaxvae.kernels.store import stored

_VECTOR = 4
_MAX_CHANNELS_PER_LANE = 40


@dataclasses.dataclass(frozen=True)
class _Pixels:
    """How a warpgroup holds (pixels, channels)."""

    channels: int

    @property
    def lanes(self) -> int:
        return math.gcd(32, self.channels // _VECTOR)

    @property
    def count(self) -> int:
        return 128 // self.lanes

    @property
    def layout(self) -> Any:
        tile = (self.count, self.lanes * _VECTOR)
        if self.lanes == 32:
            return plgpu.Layout.TILED(plgpu.Tiling((tile, (_VECTOR,))), (-3,), (-2,), -1)
        return plgpu.Layout.TILED(plgpu.Tiling((tile, (self.count // 4, _VECTOR))), (-4,), (-2, -3), -1)

    def index(self, frame: Any) -> tuple[Any, ...]:
        return lax.axis_index("sample"), frame, pl.ds(lax.axis_index("pixels") * self.count, self.count)

    def load(self, ref: Any, frame: Any) -> jax.Array:
        return load_as(self.layout, ref.at[self.index(frame)])

    def per_channel(self, ref: Any) -> jax.Array:
        return per_channel(self.layout, ref, (self.count, self.channels))

    def launch(self, body: Any, shape: tuple[int, ...], dtype: Any, *operands: Any) -> jax.Array:
        return plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct((*shape[:2], shape[2] * shape[3], shape[4]), dtype),
            grid=(shape[0], shape[2] * shape[3] // self.count),
            grid_names=("sample", "pixels"),
            compiler_params=PASS_PARAMS,
        )(*operands).reshape(shape)


def fits(shape: tuple[int, ...]) -> bool:
    """Whether the kernels take videos of this shape. They mask nothing, and hold a pixel's channels in registers."""
    pixels = _Pixels(shape[4])
    whole = shape[4] % (4 * _VECTOR) == 0 and shape[2] * shape[3] % pixels.count == 0
    return whole and shape[4] // pixels.lanes <= _MAX_CHANNELS_PER_LANE


@stored
@fenced
def transform_inputs(
    settings: tuple[int, Norm | None], x: jax.Array, history: jax.Array, gain: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For (m, norm): (batch, tiles * (m + 2), height, width, channels) in float16, and the next history."""
    (m, norm), pixels, remembered = settings, _Pixels(x.shape[4]), history.shape[1]
    lead, end = 2 - remembered, x.shape[1]  # With less than two frames of history, the first window starts in `x`.
    tiles = math.ceil((end - lead) / m)
    history_ref = jax.new_ref(_flat(history))

    def winograd_inputs(x_ref: Any, gain_ref: Any, scale_ref: Any, out_ref: Any) -> None:
        def read(numbers: list[Any]) -> list[jax.Array]:
            raw = [pixels.load(x_ref, number) for number in numbers]
            if norm is None:
                return raw
            gain = pixels.per_channel(gain_ref)
            return [normalize(norm, y.astype(jnp.float32), gain, pixels.layout).astype(x.dtype) for y in raw]

        def one_tile(tile: Any, past: list[jax.Array]) -> list[jax.Array]:
            window = past + read([jnp.minimum(lead + tile * m + i, end - 1) for i in range(m)])
            scaled = [y.astype(jnp.float32) * scale_ref[0] for y in window]
            for i, mixed in enumerate(winograd.combine(winograd.transforms(m).inputs, scaled)):
                out_ref[pixels.index(tile * (m + 2) + i)] = mixed.astype(out_ref.dtype)
            return window[-2:]

        past = [pixels.load(history_ref, i) for i in range(remembered)] + read(list(range(lead)))
        past = lax.fori_loop(0, tiles, one_tile, past)
        for i, frame in enumerate(read(list(range(end - remembered, end))) if (end - lead) % m else past[lead:]):
            history_ref[pixels.index(i)] = frame

    shape = (len(x), tiles * (m + 2), *x.shape[2:])
    y = pixels.launch(winograd_inputs, shape, jnp.float16, _flat(x), gain, scale.reshape(1))
    return y, jax.freeze(history_ref).reshape(history.shape)


@stored
def transform_outputs(
    settings: tuple[int, int, Any], products: jax.Array, scale: jax.Array, bias: jax.Array, residual: Any
) -> jax.Array:
    """For (m, frames, dtype): (batch, frames, height, width, channels), with bias and residual."""
    (m, frames, dtype), pixels = settings, _Pixels(products.shape[4])

    def winograd_outputs(products_ref: Any, scale_ref: Any, bias_ref: Any, *refs: Any) -> None:
        def one_tile(tile: Any, count: int = m) -> None:
            parts = [pixels.load(products_ref, tile * (m + 2) + i).astype(jnp.float32) for i in range(m + 2)]
            skips = [[pixels.load(ref, tile * m + i) for ref in refs[:-1]] for i in range(count)]
            scale, bias = pixels.per_channel(scale_ref), pixels.per_channel(bias_ref)
            for i, y in enumerate(winograd.combine(winograd.transforms(m).outputs[:count], parts)):
                y = sum((skip.astype(jnp.float32) for skip in skips[i]), y * scale + bias)
                refs[-1][pixels.index(tile * m + i)] = y.astype(dtype)

        if frames >= m:
            pl.loop(0, frames // m)(one_tile)
        if frames % m:
            one_tile(frames // m, frames % m)

    operands = [_flat(products), scale, bias] + ([] if residual is None else [_flat(residual)])
    return pixels.launch(winograd_outputs, (len(products), frames, *products.shape[2:]), dtype, *operands)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, x.shape[4])
