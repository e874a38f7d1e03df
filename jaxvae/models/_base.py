"""What every VAE does with its two networks: validate, place, chunk and stream."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxvae.kernels.conv import BackEnd, back_end_for
from jaxvae.models._chunks import Schedule, run_chunks
from jaxvae.models._posterior import Posterior
from jaxvae.models._sizes import Sizes
from jaxvae.models._stream import StreamKind, StreamState, check_continues, count_frames
from jaxvae.models.config import Config
from jaxvae.models.options import check_chunk, float_array, precision_name
from jaxvae.nn import Layer, Step
from jaxvae.parallel.mesh import TIME, Placement, Split

Array = jax.Array | np.ndarray


class VAE(Sizes):
    """An autoencoder. Get one from `jaxvae.load`, `jaxvae.from_torch` or `jaxvae.models.build`.

    Videos are (batch, time, height, width, channels) and images (batch, height, width, channels), with pixels in
    [-1, 1]. `encode`, `decode` and the steps compile themselves once per shape, and take these keywords, none of
    which changes the result beyond rounding:

    - `mesh`: axes named batch, time, height and width split that dimension. By default the mesh set by
      `jax.set_mesh`, or else the one that the weights or the input lie on.
    - `split`: for a mesh with other axis names, like `{"height": "tp"}`.
    - `chunk`: latent frames per step and device along time. More is faster and takes more memory. The Hopper kernels
      take up to 4 by default; `chunk=1` needs the least.
    - `implementation`: "mosaic_gpu", "xla" or "reference"; by default the fastest that applies.
    - `precision`: "highest" makes float32 true float32 on accelerators.
    - `remat`: recompute activations in the backward pass, which bounds its memory.

    A stream's first call also takes `max_frames`, the most frames that it will be fed in all: pixel frames to encode,
    latent frames to decode. HunyuanVideo 1.5 needs it, to size its memory of past frames; other models ignore it.
    """

    _state_grows: ClassVar[bool] = False
    """Whether a stream remembers every frame, and so needs `max_frames`."""

    _scaling_hint: str
    config: Config
    dtype: np.dtype
    precision: str | None
    encoder: Layer
    decoder: Layer

    def encode(self, x: Array, **options: Any) -> Posterior:
        """Pixels to a distribution over raw latents, as diffusers' `encode(x).latent_dist`."""
        self.latent_shape(np.shape(x))
        return self._run("encode", x, None, last=True, **options)[0]

    def decode(self, z: Array, **options: Any) -> jax.Array:
        """Raw latents to pixels. A model with timestep conditioning also takes `timestep`."""
        self.pixel_shape(np.shape(z))
        return self._run("decode", z, None, last=True, **options)[0]

    def encode_step(
        self, x: Array, state: StreamState | None = None, *, last: bool = False, **options: Any
    ) -> tuple[Posterior, StreamState]:
        """Encodes a clip's next frames: 1 + k * `time_ratio` at the start, where `state` is None, then multiples."""
        shape = self._checked_step("encode", np.shape(x), state, last)
        self.latent_shape(shape if state is None else (shape[0], 1, *shape[2:]))
        return self._run("encode", x, state, last=last, **options)

    def decode_step(
        self, z: Array, state: StreamState | None = None, *, last: bool = False, **options: Any
    ) -> tuple[jax.Array, StreamState]:
        """Decodes a clip's next latent frames; `state=None` starts a clip. `last` flushes a model that looks ahead."""
        self._checked_step("decode", np.shape(z), state, last)
        return self._run("decode", z, state, last=last, **options)

    def normalize(self, z: Array) -> jax.Array:
        """Raw latents to the diffusion model's latent space."""
        z, shift, scale = self._with_statistics(z)
        return ((z - shift) * scale).astype(z.dtype)

    def denormalize(self, z: Array) -> jax.Array:
        """The diffusion model's latents to raw ones, for `decode`."""
        z, shift, scale = self._with_statistics(z)
        return (z / scale + shift).astype(z.dtype)

    def streaming_refusal(self, direction: str) -> str | None:
        """Why this model cannot "encode" or "decode" chunk by chunk exactly, or None if it can."""
        return None if self.is_video else "it is an image model, which has no time to stream along"

    # What a family defines, beside the attributes of `Sizes` and its two networks.

    def _statistics(self) -> tuple[Any, Any]:
        """(shift, scale), each a number or one per channel, such that normalised = (z - shift) * scale.

        None stands for a value that the checkpoint did not give.
        """
        raise NotImplementedError

    def _head(self, direction: str, frames: int) -> int:
        """How many of a clip's frames the first step takes. After it, the state must keep its shapes."""
        return frames if self.streaming_refusal(direction) else 1

    def _fewest_frames(self, direction: str) -> int:
        """A stream that has not ended holds its input back until it has this many frames."""
        return 1

    def _looks_ahead(self, direction: str) -> bool:
        return False

    def _condition(self, direction: str, batch: int, timestep: Any) -> Any:
        """The arrays that layers find in `Step.condition`."""
        if timestep is not None:
            raise ValueError(f"timestep={timestep!r} was given, but {self.family} takes none to {direction}; drop it.")

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        return (self.encoder if direction == "encode" else self.decoder).advance(x, state, step)

    def _chunk(self, direction: str, shape: tuple[int, ...], place: Placement, chunk: int | None) -> int:
        """Latent frames per step, over all the devices along time."""
        return (chunk or 1) * place.layout.counts[TIME]

    # The machinery.

    def _run(
        self,
        direction: str,
        x: Array,
        state: StreamState | None,
        *,
        last: bool,
        mesh: Mesh | None = None,
        split: Split | None = None,
        chunk: int | None = None,
        implementation: str | None = None,
        precision: Any = None,
        remat: bool = False,
        timestep: Any = None,
        max_frames: int | None = None,
    ) -> tuple[Any, StreamState]:
        x = float_array(x)
        check_chunk(chunk)
        place = Placement.find(mesh, split, (self, x, state))
        back_end = back_end_for(place.target, self.dtype, implementation)
        kind = StreamKind(direction, (len(x), *x.shape[-3:-1]), self.dtype.name, place.layout, self.config)
        if state is not None:
            check_continues(state, kind)
        stream = state or StreamState(None, kind)
        if state is None or timestep is not None:
            stream = dataclasses.replace(stream, condition=self._condition(direction, len(x), timestep))
        if self._state_grows:
            stream = count_frames(stream, x.shape[TIME], max_frames, last=last)

        pieces, starts = (*stream.waiting, x), stream.layers is None
        frames = sum(piece.shape[TIME] for piece in pieces) if self.is_video else 1
        if starts and not last and frames < self._fewest_frames(direction):
            kept = x.copy() if isinstance(x, np.ndarray) else x  # The caller may refill its buffer.
            return self._no_frames(direction, x.shape), dataclasses.replace(stream, waiting=(*stream.waiting, kept))
        stream = dataclasses.replace(stream, waiting=(), finished=last)
        if not frames and not self._looks_ahead(direction):
            return self._no_frames(direction, x.shape), dataclasses.replace(stream, layers=None)

        ratio = self.time_ratio if direction == "encode" else 1
        head = self._head(direction, frames) if starts else 0
        if chunk is None and not remat:
            chunk = self._fastest_chunk(back_end, direction, x.shape, place, (frames - head) // ratio)
        size = self._chunk(direction, x.shape, place, chunk) * ratio
        schedule = Schedule.of(frames, head, size, closes=last, flushes=self._looks_ahead(direction))
        slots = stream.max_frames and math.ceil(stream.max_frames / ratio)
        call = _Call(direction, schedule, precision_name(precision) or self.precision, slots)
        (result, layers), _ = place.call(
            _traced,
            call,
            place.replicate(self),
            place.put(pieces, place.layout.without(TIME) if schedule.steps > 1 or len(pieces) > 1 else None),
            place.put(stream.layers),
            place.replicate(stream.condition),
            implementation=implementation,
            remat=bool(remat),
        )
        return result, dataclasses.replace(stream, layers=layers)

    def _fastest_chunk(
        self, back_end: BackEnd, direction: str, shape: tuple[int, ...], place: Placement, latents: int
    ) -> int | None:
        """For the back end to take `latents` frames; None if the family has a chunk of its own."""
        step = self._chunk(direction, shape, place, 1)
        if step != self._chunk(direction, shape, place, None):
            return None
        batch, _, height, width = place.layout.block((shape[0], 1, *shape[-3:]))
        area = height * width * (self.space_ratio**2 if direction == "decode" else 1)
        return math.gcd(latents // step, back_end.chunk(batch * self.time_ratio * area))

    def _no_frames(self, direction: str, shape: tuple[int, ...]) -> Any:
        one_frame = (self.latent_shape if direction == "encode" else self.pixel_shape)((shape[0], 1, *shape[2:]))
        empty = jnp.zeros((shape[0], 0, *one_frame[2:]), self.dtype)
        return Posterior(empty, empty) if direction == "encode" else empty

    def _checked_step(self, direction: str, shape: Sequence[int], state: Any, last: bool) -> tuple[int, ...]:
        """Only the chunk that ends a stream may be empty."""
        self._check_streams(direction)
        channels, what, multiple = self.pixel_channels, "pixels", self._frame_multiple
        if direction == "decode":
            channels, what, multiple = self.latent_channels, "latents", multiple // self.time_ratio
        shape = self._checked(shape, channels, what, fewest_frames=0 if last and state is not None else 1)
        if state is not None and shape[TIME] % multiple:
            raise ValueError(
                f"A chunk of {shape[TIME]} frames is not valid: after the first chunk, {self.family} takes multiples "
                f"of {multiple}. Hold the rest back, and at the clip's end repeat its last frame."
            )
        return shape

    def _check_streams(self, direction: str) -> None:
        if reason := self.streaming_refusal(direction):
            raise ValueError(
                f"{self.family} cannot {direction} a stream: {reason}. Call {direction} on the whole input, and "
                "split it over a mesh if it does not fit on one device."
            )

    def _with_statistics(self, z: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        self._checked(np.shape(z), self.latent_channels, "latents", fewest_frames=0)
        statistics = self._statistics()
        if any(s is None for s in statistics):
            raise ValueError(f"The checkpoint does not say how its latents are scaled. {self._scaling_hint}")
        shift, scale = (jnp.asarray(s, jnp.float32).reshape((1,) * (z.ndim - 1) + (-1,)) for s in statistics)
        return jnp.asarray(float_array(z)), shift, scale


class _Call(NamedTuple):
    direction: str
    schedule: Schedule
    precision: str | None
    max_latent_frames: int | None


def _traced(call: _Call, vae: VAE, pieces: Sequence[jax.Array], state: Any, condition: Any) -> tuple[Any, None]:
    def advance(chunk: jax.Array, state: Any, first: bool, last: bool) -> tuple[jax.Array, Any]:
        step = Step(first, last, condition, call.max_latent_frames)
        return vae._advance(call.direction, chunk.astype(vae.dtype), state, step)

    x = pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, TIME, dtype=vae.dtype)
    with jax.default_matmul_precision(call.precision) if call.precision else contextlib.nullcontext():
        y, state = run_chunks(advance, x if vae.is_video else x[:, None], state, call.schedule)
    y, state = y if vae.is_video else y.squeeze(TIME), None if call.schedule.closes else state
    if call.direction == "decode":
        return (y, state), None
    mean, logvar = jnp.split(y, [vae.latent_channels], -1)
    return (Posterior(mean, jnp.broadcast_to(jnp.clip(logvar, -30, 20), mean.shape)), state), None
