"""Which shapes a model takes, and what it makes of them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.models.clips import Clips

Shape = tuple[int, ...]


class Sizes(nnx.Module):
    """The part of a VAE that answers questions about shapes. A family sets the attributes."""

    family: str
    is_video: bool = True
    is_framewise: bool = False
    time_ratio: int = 1
    space_ratio: int
    latent_channels: int
    pixel_channels: int = 3
    _decoded_channels: int | None = None
    """Of the decoder's result, which a fine-tune may have made other than the encoder's input."""
    _lone_first_frame = True
    """Whether the first latent frame stands for one frame, and not for `time_ratio` as the others do."""
    _clips: Clips | None = None
    """If latents come in clips, each of which starts with such a lone frame."""

    def latent_shape(self, pixel_shape: Sequence[int]) -> Shape:
        """The shape that `encode` gives. A size that cannot round-trip is refused, naming the nearest that can."""
        shape = self._checked(pixel_shape, self.pixel_channels, "pixels")
        way_out = "Crop to the smaller, or pad to the larger with vae.pad(x)."
        for name, size in zip(("height", "width"), shape[-3:-1], strict=True):
            if size % self.space_ratio:
                raise ValueError(
                    f"A {name} of {size} is not valid: {self.family} takes multiples of {self.space_ratio}, such as "
                    f"{_nearest(size, self.space_ratio, 0)}. {way_out}"
                )
        picture = (shape[-3] // self.space_ratio, shape[-2] // self.space_ratio, self.latent_channels)
        if not self.is_video:
            return (shape[0], *picture)
        if not self._round_trips(shape[1]):
            multiple, extra = self._frame_multiple, self._extra_frames
            form = f"{multiple}k+{extra}" if extra else f"{multiple}k"
            raise ValueError(
                f"A clip of {shape[1]} frames is not valid: {self.family} takes {form} frames, "
                f"such as {_nearest(shape[1], multiple, extra)}. {way_out}"
            )
        return (shape[0], self._encoded_frames(shape[1]), *picture)

    def pixel_shape(self, latent_shape: Sequence[int]) -> Shape:
        """The shape that `decode` gives."""
        shape = self._checked(latent_shape, self.latent_channels, "latents")
        frames = [self._decoded_frames(shape[1])] if self.is_video else []
        channels = self._decoded_channels or self.pixel_channels
        return (shape[0], *frames, shape[-3] * self.space_ratio, shape[-2] * self.space_ratio, channels)

    def padded_shape(self, pixel_shape: Sequence[int]) -> Shape:
        """The smallest shape of the form that the model is made for, such as 4k+1 frames, that holds `pixel_shape`."""
        shape = self._checked(pixel_shape, self.pixel_channels, "pixels")
        frames = [self._padded_frames(shape[1])] if self.is_video else []
        return (shape[0], *frames, *(size + -size % self.space_ratio for size in shape[-3:-1]), shape[-1])

    def pad(self, x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        """Repeats the last frame, row and column up to `padded_shape`. Slice the decoded result back to `x.shape`."""
        widths = [(0, padded - size) for padded, size in zip(self.padded_shape(x.shape), x.shape, strict=True)]
        return np.pad(x, widths, mode="edge") if isinstance(x, np.ndarray) else jnp.pad(x, widths, mode="edge")

    @property
    def _frame_multiple(self) -> int:
        """Clips of this many times k, plus `_extra_frames`, frames round-trip. So does a lone first frame."""
        return self._clips.frames if self._clips else self.time_ratio

    @property
    def _extra_frames(self) -> int:
        return self._clips.overlap_frames if self._clips else int(self._lone_first_frame)

    def _round_trips(self, frames: int) -> bool:
        return self._padded_frames(frames) == frames

    def _padded_frames(self, frames: int) -> int:
        if frames == 1 and self._lone_first_frame:
            return 1
        return frames + (self._extra_frames - frames) % self._frame_multiple

    def _encoded_frames(self, frames: int) -> int:
        return self._clips.latents_of(frames) if self._clips else math.ceil(frames / self.time_ratio)

    def _decoded_frames(self, latent_frames: int) -> int:
        if self._clips:
            return self._clips.frames_of(latent_frames)
        return (latent_frames - 1) * self.time_ratio + (1 if self._lone_first_frame else self.time_ratio)

    def _checked(self, shape: Sequence[int], channels: int, what: str, *, fewest_frames: int = 1) -> Shape:
        shape, rank = tuple(shape), 5 if self.is_video else 4
        expected = f"(batch, {'time, ' if self.is_video else ''}height, width, {channels})"
        if len(shape) != rank or shape[-1] != channels:
            hint = ""
            if len(shape) > 1 and shape[1] == channels and len(shape) == rank:
                hint = " It looks channels-first: use moveaxis(x, 1, -1)."
            elif len(shape) == rank - 1:
                hint = " Add the missing axis: x[None] for a batch of one" + (
                    ", x[:, None] for single frames." if self.is_video else "."
                )
            raise ValueError(f"{self.family} takes {what} of shape {expected}, but got {shape}.{hint}")
        if min(shape[0], *shape[-3:]) < 1 or shape[1] < fewest_frames:
            raise ValueError(f"The {what} have shape {shape}, but no dimension of {expected} may be empty.")
        return shape


def _nearest(size: int, multiple: int, offset: int) -> str:
    below = size - (size - offset) % multiple
    return f"{below} or {below + multiple}" if below > 0 else f"{below + multiple}"
