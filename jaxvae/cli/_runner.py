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

from jaxvae.models import VAE, Posterior, calls
from jaxvae.models.options import Direction
from jaxvae.models.pixels import from_uint8, to_uint8
from jaxvae.parallel.mesh import BATCH, Placement
from jaxvae.video.latents import frame_axes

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
        """Tells whether the chunk has any effect. It has none if the model takes fixed steps, or no steps."""
        if self.vae.is_framewise or self.vae.streaming_refusal(direction):
            return self.vae.is_framewise
        return not self._scheduler(direction, {}).pace.fixed

    def _input_shape(self, direction: str) -> tuple[int, ...]:
        return self.pixel_shape() if direction == "encode" else self.vae.latent_shape(self.pixel_shape())

    def _scheduler(self, direction: Direction, options: Any) -> Any:
        return calls.scheduler_for(self.vae, direction, self._input_shape(direction), options)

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
            yield run(self._put(clip, self._valid(direction, len(clip))), chunk=self.chunks[direction]), None
        else:
            count = self.frames_per_call(direction)
            for block, _ in _blocks(frames, count, count):
                yield run(self._put(block, count)), len(block)

    def _stream(self, direction: Direction, frames: Frames, options: Any) -> Iterator[tuple[Any, int | None]]:
        shape = self._input_shape(direction)
        scheduler = self._scheduler(direction, options)
        calls.rehearse(self.vae, direction, shape, stream=True, options=options)  # They compile side by side.
        self.read_weights()
        step = functools.partial(getattr(self.vae, f"{direction}_step"), **options)
        size, flushes, ratio = scheduler.size, scheduler.pace.looks_ahead, self.vae.time_ratio
        state, fed = None, 0
        for block, is_last in _blocks(frames, scheduler.calls(shape[1])[0].frames, size):
            length = self._valid(direction, fed + len(block)) - fed
            fed += length
            if state is None:
                result, state = step(self._put(block, length), None, last=is_last, max_frames=scheduler.room(shape[1]))
                yield result, None
                continue
            if flushes:
                result, state = step(self._put(block, length), state, last=is_last)
                yield result, None
            else:
                result, state = step(self._put(block, size), state)
                yield result, length // ratio if direction == "encode" else length * ratio

    def _valid(self, direction: str, frames: int) -> int:
        """The next length of clip that the model takes."""
        return self.pixel_shape(frames)[1] if direction == "encode" else frames

    def _put(self, block: list[np.ndarray], length: int) -> jax.Array:
        """Frames on the devices, the last repeated up to `length`. Pixels travel as uint8."""
        stacked = np.stack(block + block[-1:] * (length - len(block)))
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


def _blocks(frames: Frames, first: int, size: int) -> Iterator[tuple[list[np.ndarray], bool]]:
    """Lists of `first`, then of `size` frames, and whether each is the last, which may be short."""
    block = list(itertools.islice(frames, first))
    while block:
        following = list(itertools.islice(frames, 1))
        yield block, not following
        block = following + list(itertools.islice(frames, size - 1))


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
