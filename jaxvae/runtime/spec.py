"""Describes a model to the runtime, whether it is of a published family or made of a user's own networks."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.options import Direction
from jaxvae.runtime.tiles import Tiles

Shape = tuple[int, ...]
Model = Any
"""A module with an `encoder` and a `decoder`, and with whatever else its `Spec`'s functions read."""
Statistic = float | tuple[float, ...] | None


class Streaming(NamedTuple):
    """Says how the input of an encoder or a decoder may be cut into steps."""

    refusal: str | None = None
    """The reason why it cannot be cut at all."""
    first: int = 1
    """The input frames of a clip's first step, after which the state keeps its shapes. A stream waits for them."""
    chunk: int | None = None
    """The latent frames of a step, if the network knows better than the back end. For fixed clips, its tiles."""
    fixed: bool = False
    """That chunk is part of the model's arithmetic: nothing changes it, and frames left over join the first step."""
    looks_ahead: bool = False
    """Results lag behind the input, until a last step that is unlike the others flushes them."""
    remembers_all: bool = False
    """The state holds every past frame, so a stream must say how many there will be."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """All that the runtime knows of a model, apart from its networks. Its functions must be defined at module level."""

    family: str = "custom"
    config: Config = dataclasses.field(default_factory=lambda: Config({}))
    is_inferred: bool = False
    """Whether the sizes and the streaming come from tracing the networks."""
    settings: Hashable = ()
    """The contents of the networks' mutable attributes, so that a change to one of them compiles anew."""

    space_ratio: int
    frames: FrameRatio | None
    """None for an image model."""
    is_framewise: bool = False
    latent_channels: int
    pixel_channels: int = 3
    decoded_channels: int | None = None
    """The channels of the decoder's result, which a fine-tune may have made other than `pixel_channels`."""

    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    precision: str | None = None
    is_convolutional: bool = True
    """Whether convolutions do the work. In float16, they then scale their operands so that nothing overflows."""
    encodes_in_float32: bool = False
    clamps: bool = False
    """Whether decoded pixels are clamped to [-1, 1]."""
    takes_timestep: bool = False
    condition: Callable[[Model, jax.Array, jax.Array | None], jax.Array | None] | None = None
    """Makes `Step.condition` from the model, a step's input and the caller's timestep."""

    encoding: Streaming = Streaming()  # noqa: RUF009
    decoding: Streaming = Streaming()  # noqa: RUF009

    tiles: Tiles | None = None
    """What `tiles=True` means."""
    always_tiled: bool = False
    """Whether `tiles` are part of the model, and apply unless a call says `tiles=False`."""
    clamps_tiles: bool = True
    """Whether `clamps` holds for blended tiles too."""
    adapt_tiles: Callable[[Config, Direction, Tiles], Tiles] | None = None
    """Gives the tiles that diffusers really cuts when it is set to the given ones."""

    shift: Statistic = 0.0
    scale: Statistic = 1.0
    """Normalised latents are `(z - shift) * scale`. None stands for a value that the checkpoint did not give."""
    stored_scaling: Callable[[Model], tuple[ArrayLike | None, ArrayLike | None]] | None = None
    """Gives the shift and the scale of a model that keeps them among its weights."""
    scaling_hint: str = ""
    patch: tuple[int, int] | None = None
    """The rows and columns of the patches that are moved into the channels before latents are normalised."""

    @property
    def scales_to_float16(self) -> bool:
        """Whether convolutions multiply in scaled float16, with float32 activations between them."""
        return self.is_convolutional and self.dtype == np.float16

    @property
    def is_video(self) -> bool:
        return self.frames is not None

    @property
    def time_ratio(self) -> int:
        return self.frames.ratio if self.frames else 1

    @property
    def normalized_channels(self) -> int:
        return self.latent_channels * math.prod(self.patch or ())

    def streaming(self, direction: str) -> Streaming:
        if not self.is_video:
            return Streaming("it is an image model, which has no time to stream along")
        return self.encoding if direction == "encode" else self.decoding

    def chosen_tiles(self, tiles: object) -> Tiles | None:
        """Returns what a call's `tiles` option means for this model."""
        if tiles is False or (tiles is None and not self.always_tiled):
            return None
        chosen = self.tiles if tiles is None or tiles is True else tiles
        if not isinstance(chosen, Tiles):
            problem = f"{self.family} has no tiles of its own" if chosen is None else f"tiles={tiles!r} is not valid"
            raise ValueError(f"{problem}. Give their size in pixels, like tiles=jaxvae.models.Tiles(256).")
        if chosen.frames is not None and type(self.frames) is not FrameRatio:
            raise ValueError(f"{self.family} cannot be cut into tiles along time. Leave frames out of {chosen}.")
        return chosen

    def latent_shape(self, pixel_shape: Sequence[int]) -> Shape:
        """Returns the shape that encoding gives, or refuses a size that cannot round-trip."""
        shape = self.checked(pixel_shape, self.pixel_channels, "pixels")
        way_out = "Crop to the smaller, or pad to the larger with vae.pad(x)."
        for name, size in zip(("height", "width"), shape[-3:-1], strict=True):
            if size % self.space_ratio:
                raise ValueError(
                    f"A {name} of {size} is not valid: {self.family} takes multiples of {self.space_ratio}, such as "
                    f"{_nearest(size, self.space_ratio, 0)}. {way_out}"
                )
        if self.frames and not self.frames.round_trips(shape[1]):
            multiple, extra = self.frames.multiple, self.frames.extra
            form = f"{multiple}k+{extra}" if extra else f"{multiple}k"
            raise ValueError(
                f"A clip of {shape[1]} frames is not valid: {self.family} takes {form} frames, "
                f"such as {_nearest(shape[1], multiple, extra)}. {way_out}"
            )
        return self.result_shape("encode", shape)

    def is_valid(self, pixel_shape: Shape, *, whole: bool) -> bool:
        """Returns whether pixels of this shape round-trip. The length counts only for a `whole` clip."""
        fits_in_time = not (self.frames and whole) or self.frames.round_trips(pixel_shape[1])
        return fits_in_time and not any(size % self.space_ratio for size in pixel_shape[-3:-1])

    def pixel_shape(self, latent_shape: Sequence[int]) -> Shape:
        """Returns the shape that decoding gives."""
        if tuple(latent_shape[-1:]) == (self.normalized_channels,) != (self.latent_channels,):
            raise ValueError(
                f"{self.family} decodes latents of {self.latent_channels} channels, but got {tuple(latent_shape)}. "
                "Those look like the diffusion model's, which are packed: call decode(vae.denormalize(z))."
            )
        return self.result_shape("decode", self.checked(latent_shape, self.latent_channels, "latents"))

    def result_shape(self, direction: Direction, shape: Shape) -> Shape:
        """Returns the shape of the result for a whole input of `shape`, which is not checked."""
        if direction == "encode":
            frames = [self.frames.latents_of(shape[1])] if self.frames else []
            return (shape[0], *frames, *(size // self.space_ratio for size in shape[-3:-1]), self.latent_channels)
        frames = [self.frames.frames_of(shape[1])] if self.frames else []
        channels = self.decoded_channels or self.pixel_channels
        return (shape[0], *frames, *(size * self.space_ratio for size in shape[-3:-1]), channels)

    def padded_shape(self, pixel_shape: Sequence[int]) -> Shape:
        """Returns the smallest valid shape that holds `pixel_shape`."""
        shape = self.checked(pixel_shape, self.pixel_channels, "pixels")
        frames = [self.frames.padded(shape[1])] if self.frames else []
        return (shape[0], *frames, *(size + -size % self.space_ratio for size in shape[-3:-1]), shape[-1])

    def checked(self, shape: Sequence[int], channels: int, what: str, *, fewest_frames: int = 1) -> Shape:
        """Returns `shape` as a tuple, if it has the model's rank and these channels, and is not empty."""
        shape, rank = tuple(shape), 5 if self.is_video else 4
        expected = f"(batch, {'time, ' if self.is_video else ''}height, width, {channels})"
        if len(shape) != rank or shape[-1] != channels:
            hint = ""
            if len(shape) == rank and shape[1] == channels:
                hint = " It looks channels-first: use moveaxis(x, 1, -1)."
            elif len(shape) == rank - 1:
                hint = " Add the missing axis: x[None] for a batch of one"
                hint += ", x[:, None] for single frames." if self.is_video else "."
            raise ValueError(f"{self.family} takes {what} of shape {expected}, but got {shape}.{hint}")
        if min(shape[0], *shape[-3:]) < 1 or shape[1] < fewest_frames:
            hint = " Only the chunk that ends a stream may have no frames." if self.is_video and not shape[1] else ""
            raise ValueError(f"The {what} have shape {shape}, but no dimension of {expected} may be empty.{hint}")
        return shape


def _nearest(size: int, multiple: int, offset: int) -> str:
    below = size - (size - offset) % multiple
    return f"{below} or {below + multiple}" if below > 0 else f"{below + multiple}"
