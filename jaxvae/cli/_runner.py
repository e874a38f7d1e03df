"""Takes a stream of frames through a model, in as little memory as the model allows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxvae.models import VAE, Posterior
from jaxvae.parallel.mesh import BATCH, TIME, Placement
from jaxvae.runtime import blocks, dispatch
from jaxvae.runtime.call import Call
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.options import Direction
from jaxvae.runtime.pixels import from_uint8, to_uint8
from jaxvae.video import frame_axes

Frames = Iterator[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Runner:
    """A model set up for one clip, which it takes frame by frame, as a stream, or whole.

    Attributes:
        read_weights: Must be called before the model runs. Later calls do nothing.
        size: The clip's frames, height and width, before padding. When encoding, the frames are an estimate.
        chunks: The chunk for "encode" and for "decode". To an image model it is frames per step and device.
        options: The model's other keywords, for each direction.
        tiles: Whether to take the model's blended tiles.
    """

    vae: VAE
    read_weights: Callable[[], None]
    size: tuple[int, int, int]
    mesh: Mesh | None
    chunks: dict[str, int | None]
    options: dict[str, dict[str, Any]]
    tiles: bool | None = None

    def encode(self, frames: Iterable[np.ndarray]) -> Frames:
        """uint8 frames to float32 latent frames, which are the posterior's mean."""
        *_, height, width, _ = self.pixel_shape()
        border = ((0, height - self.size[1]), (0, width - self.size[2]), (0, 0))
        padded = (np.pad(frame, border, mode="edge") for frame in frames) if np.any(border) else iter(frames)
        return self._fetch("encode", self._dispatch("encode", padded), _checked_mean)

    def decode(self, latents: Iterable[np.ndarray]) -> Frames:
        """Latent frames to uint8 frames of the clip's height and width. The last few may be padding."""
        frames = self._fetch("decode", self._dispatch("decode", iter(latents)), _checked_uint8)
        return (frame[: self.size[1], : self.size[2]] for frame in frames)

    def mode(self, direction: str) -> str:
        if self.vae.is_framewise:
            return "frame by frame"
        return "whole" if self.tiles or self.vae.streaming_refusal(direction) else "streamed"

    def pixel_shape(self, frames: int | None = None) -> tuple[int, ...]:
        """The padded shape of the clip, or of so many of its frames."""
        front = [frames or self.size[0] if axis == -1 else axis for axis in frame_axes(self.vae)]
        return self.vae.padded_shape((*front, *self.size[1:], self.vae.pixel_channels))

    def frames_per_call(self, direction: str) -> int:
        """How many frames an image model takes at once."""
        return (self.chunks[direction] or 1) * self._place.layout.counts[BATCH]

    def takes_chunk(self, direction: Direction) -> bool:
        """Returns whether the chunk has any effect. It has none if the model takes fixed steps, or no steps."""
        streaming = self.vae.spec.streaming(direction)
        return self.vae.is_framewise or not (streaming.refusal or streaming.fixed)

    def call(self, direction: Direction) -> Call:
        """Returns the runtime's description of a call in this direction."""
        options: Any = {"mesh": self.mesh, "chunk": self.chunks.get(direction), **self.options.get(direction, {})}
        shape = self._input_shape(direction, 1 if self.vae.is_framewise else None)
        return Call.of(self.vae.spec, direction, shape, options, arrays=self.vae, tiles=self.tiles)

    def _input_shape(self, direction: str, frames: int | None = None) -> tuple[int, ...]:
        pixels = self.pixel_shape(frames)
        return pixels if direction == "encode" else self.vae.latent_shape(pixels)

    @functools.cached_property
    def _place(self) -> Placement:
        return Placement.find(self.mesh, None, self.vae)

    def _dispatch(self, direction: Direction, frames: Frames) -> Iterator[tuple[Any, int | None]]:
        """Starts each call, and yields its result with how many of the result's frames count (None for all)."""
        options = {"mesh": self.mesh, **self.options[direction]}
        run = functools.partial(getattr(self.vae, direction), tiles=self.tiles, **options)
        if self.mode(direction) == "streamed":
            yield from self._stream(direction, frames, {**options, "chunk": self.chunks[direction]})
            return
        self.read_weights()
        if self.mode(direction) == "whole":
            clip = list(frames)
            length = self.pixel_shape(len(clip))[TIME] if direction == "encode" else len(clip)
            yield run(self._put(blocks.padded(clip, length)), chunk=self.chunks[direction]), None
        else:
            count = self.frames_per_call(direction)
            for block, _ in blocks.batched(frames, count, count):
                yield run(self._put(blocks.padded(block, count))), len(block)

    def _stream(self, direction: Direction, frames: Frames, options: Any) -> Iterator[tuple[Any, int | None]]:
        call, expected = self.call(direction), self._input_shape(direction)[TIME]
        dispatch.precompile(call, self.vae, expected, options, stream=True)  # They compile while the weights are read.
        self.read_weights()
        scheduler, state = scheduler_for(call), None
        step = functools.partial(getattr(self.vae, f"{direction}_step"), **options)
        for block in blocks.stream_blocks(scheduler, frames, expected):
            room = None if state else scheduler.max_frames(expected)
            result, state = step(self._put(block.frames), state, last=block.last, max_frames=room)
            yield result, block.results

    def _put(self, block: list[np.ndarray]) -> jax.Array:
        """Returns the frames on the devices. Pixels travel as uint8."""
        stacked = np.stack(block)
        x: Any = stacked.reshape(*frame_axes(self.vae), *stacked.shape[1:])
        x = x if self.mesh is None else self._place.put(x)
        return _from_uint8(x) if x.dtype == np.uint8 else x

    def _fetch(self, direction: str, results: Iterator[tuple[Any, int | None]], finish: Callable[..., Any]) -> Frames:
        """Brings results to the host one call late, so that the devices work while files are read and written."""
        for (values, is_finite), count in _one_late((finish(result), count) for result, count in results):
            if not is_finite:
                cure = "its weights or input may be damaged"
                if self.vae.dtype == np.float16:
                    cure = "float16 may have overflowed, so try --dtype bfloat16 or float32"
                raise ValueError(f"the model's {direction}r gave NaN or infinite values; {cure}")
            yield from np.asarray(values).reshape(-1, *values.shape[-3:])[:count]


def _one_late(items: Iterator[Any]) -> Iterator[Any]:
    """Yields each item only when the next has been made."""
    return (item for item, _ in itertools.pairwise(itertools.chain(items, [None])))


_from_uint8 = jax.jit(from_uint8)


@jax.jit
def _checked_uint8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return to_uint8(x), jnp.isfinite(x).all()


@jax.jit
def _checked_mean(posterior: Posterior) -> tuple[jax.Array, jax.Array]:
    return posterior.mean.astype(jnp.float32), jnp.isfinite(posterior.mean).all()
