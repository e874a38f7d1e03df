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

from jaxvae.cli._options import RunOptions
from jaxvae.models import VAE, Posterior
from jaxvae.parallel.mesh import BATCH, TIME, Placement
from jaxvae.runtime import blocks, dispatch
from jaxvae.runtime.call import Call
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.options import Direction, Options
from jaxvae.runtime.pixels import from_uint8, to_uint8
from jaxvae.video import Clip, frame_axes, padded_shape

Frames = Iterator[np.ndarray]
_Started = tuple[jax.Array | Posterior, int | None]
"""The result of a call that may still be running, and how many of its frames count, or None for all."""


@dataclasses.dataclass(frozen=True)
class ClipRunner:
    """A model set up for one clip, which it takes frame by frame, as a stream, or whole.

    Attributes:
        read_weights: Must be called before the model runs. Later calls do nothing.
        frames: The clip's length, before padding. When encoding, it is an estimate.
        chunks: The chunk for "encode" and for "decode". To an image model it is frames per step and device.
    """

    vae: VAE
    read_weights: Callable[[], None]
    frames: int
    clip: Clip
    mesh: Mesh | None
    chunks: dict[str, int | None]
    running: RunOptions

    @property
    def tiles(self) -> bool | None:
        return self.running.tiles or None

    @property
    def has_alpha(self) -> bool:
        return self.vae.pixel_channels == 4

    def options(self, direction: Direction) -> Options:
        running, chunk = self.running, self.chunks[direction]
        timestep = running.timestep if direction == "decode" else None
        return {"mesh": self.mesh, "chunk": chunk, "implementation": running.implementation, "timestep": timestep}

    def encode(self, frames: Iterable[np.ndarray]) -> Frames:
        """Encodes uint8 frames to float32 latent frames, which are the posterior's mean."""
        *_, height, width, _ = self.pixel_shape()
        border = ((0, height - self.clip.height), (0, width - self.clip.width), (0, 0))
        padded = (np.pad(frame, border, mode="edge") for frame in frames) if np.any(border) else iter(frames)
        return self._fetch("encode", self._dispatch("encode", padded), _checked_mean)

    def decode(self, latents: Iterable[np.ndarray], *, as_uint8: bool = True) -> Frames:
        """Decodes latent frames to frames of the clip's height and width. The last few may be padding."""
        frames = self._fetch(
            "decode", self._dispatch("decode", iter(latents)), _checked_uint8 if as_uint8 else _checked
        )
        return (frame[: self.clip.height, : self.clip.width] for frame in frames)

    def mode(self, direction: str) -> str:
        if self.vae.is_framewise:
            return "frame by frame"
        return "whole" if self.tiles or self.vae.streaming_refusal(direction) else "streamed"

    def pixel_shape(self, frames: int | None = None) -> tuple[int, ...]:
        """Returns the padded shape of the clip, or of so many of its frames."""
        return padded_shape(self.vae, frames or self.frames, self.clip)

    def frames_per_call(self, direction: str) -> int:
        """Returns how many frames an image model takes at once."""
        return (self.chunks[direction] or 1) * self._place.layout.counts[BATCH]

    def call(self, direction: Direction) -> Call:
        """Returns the runtime's description of a call in this direction."""
        shape = self._input_shape(direction, 1 if self.vae.is_framewise else None)
        return Call.of(self.vae.spec, direction, shape, self.options(direction), arrays=self.vae, tiles=self.tiles)

    def _input_shape(self, direction: str, frames: int | None = None) -> tuple[int, ...]:
        pixels = self.pixel_shape(frames)
        return pixels if direction == "encode" else self.vae.latent_shape(pixels)

    @functools.cached_property
    def _place(self) -> Placement:
        return Placement.find(self.mesh, None, self.vae)

    def _dispatch(self, direction: Direction, frames: Frames) -> Iterator[_Started]:
        """Starts each call, and yields its result without waiting for it."""
        run = functools.partial(getattr(self.vae, direction), tiles=self.tiles, **self.options(direction))
        if self.mode(direction) == "streamed":
            yield from self._stream(direction, frames)
            return
        self.read_weights()
        if self.mode(direction) == "whole":
            clip = list(frames)
            length = self.pixel_shape(len(clip))[TIME] if direction == "encode" else len(clip)
            yield run(self._put(blocks.padded(clip, length))), None
        else:
            count = self.frames_per_call(direction)
            for block, _ in blocks.batched(frames, count, count):
                yield run(self._put(blocks.padded(block, count)), chunk=None), len(block)

    def _stream(self, direction: Direction, frames: Frames) -> Iterator[_Started]:
        call, options, expected = self.call(direction), self.options(direction), self._input_shape(direction)[TIME]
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

    def _fetch(self, direction: str, results: Iterator[_Started], finish: Callable[..., Any]) -> Frames:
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
def _checked(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.astype(jnp.float32), jnp.isfinite(x).all()


def _checked_mean(posterior: Posterior) -> tuple[jax.Array, jax.Array]:
    return _checked(posterior.mean)
