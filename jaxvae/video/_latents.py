"""Reads and writes the latent file: a safetensors file with a clip's latents, and the facts needed to restore it.

The safetensors library writes only whole tensors and reads through a memory map, so memory would grow with the clip
either way. Here it checks the header, and the frames, which lie one after another, are read and written directly.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Float32
from numpy.typing import DTypeLike

from jaxvae.files import atomic_write
from jaxvae.models import VAE, Posterior
from jaxvae.runtime.options import float_dtype
from jaxvae.video import _header
from jaxvae.video._clip import Clip
from jaxvae.video._fingerprints import fingerprint
from jaxvae.video._header import MEAN, ORIGIN_KEY, LatentHeader
from jaxvae.video._paths import OverwriteGuard, PathLike

Append = Callable[[LatentHeader, ArrayLike, ArrayLike | None], None]
"""A function that takes the header so far, then the next means and log-variances as (time, height, width, channels)."""

_SPOOLED_BYTES = 4 << 20

LEAST_LOGVAR = -30.0
"""The value at which posteriors clamp their log-variance. It stands for no spread at all."""


class LatentReader:
    """Reads a file from `jaxvae encode`. Iterating gives its latent frames, each `(height, width, channels)` float32.

    Args:
        path: The latent file.

    Attributes:
        header: What the file says about its contents, such as their `shape`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.header, self._starts = _header.read(self.path)

    def __iter__(self) -> Iterator[Float32[np.ndarray, "height width channels"]]:
        return self._frames(MEAN)

    def _frames(self, tensor: str) -> Iterator[np.ndarray]:
        shape, dtype = self.header.shape[-3:], jnp.dtype(self.header.dtype)
        with self.path.open("rb") as file:
            file.seek(self._starts[tensor])
            for index in range(math.prod(self.header.shape[:-3])):
                frame = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).astype(np.float32)
                if not np.isfinite(frame).all():
                    raise ValueError(f"{self.path} holds NaN or infinite values in latent frame {index}")
                yield frame.reshape(shape)


def write_latents(
    path: PathLike,
    latents: Posterior | Float[ArrayLike, "*frames height width channels"],
    vae: VAE,
    *,
    model: str = "",
    clip: Clip | None = None,
    frames: int | None = None,
    caption: str = "",
    dtype: DTypeLike = "float32",
    overwrite: bool = False,
) -> None:
    """Writes one clip's latents to a file that `jaxvae decode`, `LatentReader` and `LatentDataset` read.

    Args:
        path: The file, which appears whole or not at all. Its name ends in `.safetensors`, or has no suffix.
        latents: What `vae.encode` gave for one clip, or raw latents as `vae.decode` takes them. To an image model, the
            batch is the clip's frames.
        vae: The model whose encoder made them. The file records that encoder's fingerprint.
        model: A name that `jaxvae.load` takes for it, with which `jaxvae decode` needs no `--model`.
        clip: The source's size, before padding, and its rate. By default the decoded size, at 25 frames a second.
        frames: The source's length, before padding. By default the decoded length.
        caption: Text to keep with them.
        dtype: The dtype of the stored values: float32, bfloat16 or float16.
        overwrite: Replaces an existing file that this function did not write.
    """
    mean, logvar = (latents.mean, latents.logvar) if isinstance(latents, Posterior) else (latents, None)
    shape = np.shape(mean)
    *front, height, width, _ = vae.pixel_shape(shape)
    if vae.is_video and shape[1 if vae.is_framewise else 0] != 1:
        raise ValueError(f"a latent file holds one clip, but the latents have shape {shape}; write each to its own")
    clip, frames = clip or Clip(height, width), math.prod(front) if frames is None else frames
    if frames < 1 or latent_shape(vae, frames, clip) != shape:
        size = f"{frames} frames of height {clip.height} and width {clip.width}"
        raise ValueError(f"latents of shape {shape} are not those of {size}; correct clip= and frames=")
    path, guard, stored = Path(path), OverwriteGuard(overwrite=overwrite), float_dtype("dtype", dtype).name
    check_suffix(path)
    origin = {ORIGIN_KEY: guard.tag}
    header = LatentHeader(clip, frames, vae.family, model, shape, stored, False, caption, origin, fingerprint(vae))
    with latent_writer(path, frame_axes(vae), guard.check) as append:
        in_frames = (-1, *shape[-3:])
        append(header, np.reshape(mean, in_frames), None if logvar is None else np.reshape(logvar, in_frames))


def check_suffix(path: Path) -> None:
    """Refuses a name that promises another format than the latent file's."""
    if path.suffix.lower() not in ("", ".safetensors"):
        raise ValueError(f"{path} would hold safetensors, which {path.suffix} does not stand for; use .safetensors")


def frame_axes(vae: VAE) -> tuple[int, ...]:
    """Returns the axes in front of height in a model's arrays for one clip, with -1 for the one that counts frames."""
    if not vae.is_framewise:
        return (1, -1)
    return (-1, 1) if vae.is_video else (-1,)


def check_round_trips(vae: VAE) -> None:
    """Refuses a model whose result cannot be compared with its input."""
    for half in ("encoder", "decoder"):
        if getattr(vae, half) is None:
            raise ValueError(f"this {vae.family} has no {half}, and a round trip needs both halves; load them together")
    if vae.pixel_channels not in (3, 4) or vae.spec.decoded_channels not in (None, vae.pixel_channels):
        raise ValueError(
            f"this {vae.family} takes {vae.pixel_channels} channels and gives "
            f"{vae.spec.decoded_channels or vae.pixel_channels}, but a round trip needs RGB or RGBA at both ends"
        )


def padded_shape(vae: VAE, frames: int, clip: Clip) -> tuple[int, ...]:
    """Returns the shape of the pixels that a model is given for a clip."""
    front = [frames if axis == -1 else axis for axis in frame_axes(vae)]
    return vae.padded_shape((*front, clip.height, clip.width, vae.pixel_channels))


def latent_shape(vae: VAE, frames: int, clip: Clip) -> tuple[int, ...]:
    return vae.latent_shape(padded_shape(vae, frames, clip))


def sample_latents(vae: VAE) -> np.ndarray:
    """Returns latents of a small picture that the model can normalise, all 1."""
    rows, columns = vae.spec.patch or (2, 2)
    return np.ones(latent_shape(vae, 1, Clip(rows * vae.space_ratio, columns * vae.space_ratio)), np.float32)


@contextmanager
def latent_writer(path: Path, frame_axes: tuple[int, ...], check: Callable[[Path], None]) -> Iterator[Append]:
    """Yields a function that appends latents to a new file, which appears when the block ends.

    Args:
        path: The file. It gets the last header that was given, with the shape of the latents that were appended.
        frame_axes: The stored tensor's axes in front of height, with -1 for the frames.
        check: Raises if `path` may not be replaced. It is called at the start, and again just before replacing.
    """
    last: LatentHeader | None = None
    latent_frames = room = 0

    def append(header: LatentHeader, mean: ArrayLike, logvar: ArrayLike | None) -> None:
        nonlocal last, latent_frames, room
        values = storable(mean, header.dtype, path)
        if values.ndim != 4 or (last and values.shape[1:] != last.shape[-3:]):
            raise ValueError(f"latents must be (time, height, width, channels), of one size; got {values.shape}")
        latent_frames += len(values)
        shape = (*(latent_frames if axis == -1 else axis for axis in frame_axes), *values.shape[1:])
        last = replace(header, shape=shape, has_logvar=logvar is not None)
        if not room:  # The length is known only at the end, so the header gets room for the largest numbers.
            room = file.seek(len(_header.serialise(replace(last, frames=2**64, shape=(2**64, *shape)))))
        file.write(values.tobytes())
        if logvar is not None:
            clamped = np.maximum(np.asarray(logvar, np.float32), LEAST_LOGVAR)
            logvars.write(storable(clamped, header.dtype, path).tobytes())

    check(path)
    with atomic_write(path) as draft:
        # The log-variances follow all of the means, so they wait in a file of their own.
        with draft.open("wb") as file, tempfile.SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(draft.parent)) as logvars:
            yield append
            if last is None or latent_frames == 0:
                raise ValueError(f"there are no latents to write to {path}")
            logvars.seek(0)
            shutil.copyfileobj(logvars, file)
            file.seek(0)
            file.write(_header.serialise(last, room))
        check(path)


def storable(latents: ArrayLike, dtype: str, path: Path) -> np.ndarray:
    """Returns latents as contiguous values of `dtype`, and refuses any that are not finite in it."""
    values = np.asarray(latents)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise ValueError(f"the latents for {path} must be floating-point values; got {values.dtype}")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, jnp.dtype(dtype))
    if not np.isfinite(values).all():
        raise ValueError(f"the latents for {path} hold NaN or infinite values, as {dtype}")
    return values
