"""Winograd's prologue and epilogue for Hopper, each of which is one pass over memory.

The prologue also applies the norm and updates the history in place; the epilogue adds bias and residual. Both see a
frame as a list of pixels, give each pixel to a few lanes of a warp, and keep all of a tile's frames in registers.
"""

import dataclasses
import math
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxvae.compilation.in_place import fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import Affine, Source, Video
from jaxvae.kernels.conv.hopper.pipeline import split
from jaxvae.kernels.conv.hopper.registers import PASS_PARAMS, load_as, normalize, per_channel, silu_of_twice
from jaxvae.kernels.norm import Norm

_VECTOR = 4
_MAX_CHANNELS_PER_LANE = 40


@dataclasses.dataclass(frozen=True)
class _Pixels:
    """The layout in which a warpgroup holds (pixels, channels)."""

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

    def launch(self, body: Any, shape: tuple[int, ...], dtype: DTypeLike, *operands: Any) -> jax.Array:
        return plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct((*shape[:2], shape[2] * shape[3], shape[4]), dtype),
            grid=(shape[0], shape[2] * shape[3] // self.count),
            grid_names=("sample", "pixels"),
            compiler_params=PASS_PARAMS,
        )(*operands).reshape(shape)


def fits(shape: tuple[int, ...]) -> bool:
    """Returns whether the kernels take this shape. They mask nothing, and hold a pixel's channels in registers."""
    pixels = _Pixels(shape[4])
    whole = shape[4] % (4 * _VECTOR) == 0 and shape[2] * shape[3] % pixels.count == 0
    return whole and shape[4] // pixels.lanes <= _MAX_CHANNELS_PER_LANE


def can_read(source: Source | None) -> TypeGuard[Affine]:
    """Returns whether the prologue can read `source`. A block's pixels must share a modulation or have one each."""
    if not isinstance(source, Affine):
        return False
    if source.modulation is None:
        return True
    count, width = _Pixels(source.raw.shape[4]).count, source.raw.shape[3]
    factor = width // source.modulation.scale.shape[3]
    return factor % count == 0 or source.modulation.scale.shape == source.raw.shape


def _apply(source: Affine, refs: Any, shape: tuple[int, ...], y: jax.Array, frame: Any) -> jax.Array:
    """Applies the last step of a group norm to a block of one frame of its input."""
    pixels, sample = _Pixels(shape[4]), lax.axis_index("sample")
    y = y * pixels.per_channel(refs.scale.at[sample, 0, 0]) + pixels.per_channel(refs.shift.at[sample, 0, 0])
    if source.modulation is not None:
        height, width = source.modulation.scale.shape[2:4]
        row, column = split(lax.axis_index("pixels") * pixels.count, shape[3])
        place = lax.div(row, shape[2] // height) * width + lax.div(column, shape[3] // width)

        def modulation(ref: Any) -> jax.Array:
            if width == shape[3]:
                return pixels.load(ref, frame).astype(jnp.float32)
            return pixels.per_channel(ref.at[sample, frame, place]).astype(jnp.float32)

        y = y * modulation(refs.modulation.scale) + modulation(refs.modulation.shift)
    return silu_of_twice(0.5 * y) if source.silu else y


def transform_inputs(
    settings: tuple[int, Norm | None], video: Video | Affine, history: Video, gain: jax.Array | None, scale: jax.Array
) -> tuple[Video, Video]:
    """Returns (batch, tiles * (m + 2), ...) in float16 and the next history, for the settings (m, norm)."""
    if isinstance(video, Affine) and video.modulation is not None:
        return _transform_inputs(settings, video, history, gain, scale)
    y, kept = _transform_inputs(settings, *in_one_row((video, history)), gain, scale)
    return y.reshape(len(y), -1, *history.shape[2:]), kept.reshape(history.shape)


def transform_outputs(
    settings: tuple[int, int, Any], products: Video, scale: jax.Array, bias: jax.Array, residual: Video | None
) -> Video:
    """Returns (batch, frames, ...) with bias and residual added, for the settings (m, frames, dtype)."""
    y = _transform_outputs(settings, in_one_row(products), scale, bias, in_one_row(residual))
    return y.reshape(len(y), -1, *products.shape[2:])


def in_one_row(videos: Any) -> Any:
    """Reshapes each picture into one row, so that pictures of one area share a compiled kernel."""
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], 1, -1, x.shape[4]), videos)


@exported_kernel
@fenced
def _transform_inputs(
    settings: tuple[int, Norm | None], video: Video | Affine, history: Video, gain: jax.Array | None, scale: jax.Array
) -> tuple[Video, Video]:
    x = video.raw if isinstance(video, Affine) else video
    (m, norm), pixels, history_frames = settings, _Pixels(x.shape[4]), history.shape[1]
    lead, end = 2 - history_frames, x.shape[1]  # With less than two frames of history, the first window starts in `x`.
    tiles = math.ceil((end - lead) / m)
    history_ref = jax.new_ref(_flat(history))
    operands, structure = jax.tree.flatten((jax.tree.map(_flat, video), gain, scale.reshape(1)))

    def winograd_inputs(*refs: Any) -> None:
        (video_refs, gain_ref, scale_ref), out_ref = jax.tree.unflatten(structure, refs[:-1]), refs[-1]

        def read(numbers: list[Any]) -> list[jax.Array]:
            if isinstance(video, Affine):
                raw = [pixels.load(video_refs.raw, number).astype(jnp.float32) for number in numbers]
                return [
                    _apply(video, video_refs, x.shape, *pair).astype(x.dtype) for pair in zip(raw, numbers, strict=True)
                ]
            raw = [pixels.load(video_refs, number) for number in numbers]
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

        past = [pixels.load(history_ref, i) for i in range(history_frames)] + read(list(range(lead)))
        past = lax.fori_loop(0, tiles, one_tile, past)
        for i, frame in enumerate(read(list(range(end - history_frames, end))) if (end - lead) % m else past[lead:]):
            history_ref[pixels.index(i)] = frame

    shape = (len(x), tiles * (m + 2), *x.shape[2:])
    y = pixels.launch(winograd_inputs, shape, jnp.float16, *operands)
    return y, jax.freeze(history_ref).reshape(history.shape)


@exported_kernel
def _transform_outputs(
    settings: tuple[int, int, Any], products: jax.Array, scale: jax.Array, bias: jax.Array, residual: Any
) -> jax.Array:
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
