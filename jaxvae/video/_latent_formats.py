"""Writes a clip's latents in jaxvae's format, ComfyUI's or musubi-tuner's."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike
from safetensors.numpy import save

from jaxvae.families import family_of
from jaxvae.families.common.interop import Interop, LatentSpace, Musubi
from jaxvae.files import atomic_write
from jaxvae.models import VAE
from jaxvae.runtime.config import LOOK_ALIKES
from jaxvae.video._clip import Clip
from jaxvae.video._fingerprints import fingerprint
from jaxvae.video._header import ENCODER_KEY, VERSION_KEY, LatentHeader, as_metadata, as_text
from jaxvae.video._latents import (
    Append,
    check_suffix,
    frame_axes,
    latent_shape,
    latent_writer,
    padded_shape,
    sample_latents,
    storable,
)

LatentFormat = Literal["jaxvae", "comfyui", "musubi"]

COMFYUI_TENSOR = "latent_tensor"
COMFYUI_MARK = "latent_format_version_0"
"""An empty tensor. Without it, ComfyUI takes the values to be scaled as in Stable Diffusion 1.5."""

_MUSUBI_VERSION = "1.0.1"
_MUSUBI_STEP = 16  # Its sizes are multiples of this, since its diffusion models take 2x2 latents of ratio 8 at a time.


def interop_of(vae: VAE) -> Interop:
    record = family_of(vae)
    return Interop() if record is None else record.interop


def format_for(path: Path, format: LatentFormat | None) -> LatentFormat:
    """Returns the format to write to a path, and refuses one that its suffix does not stand for."""
    is_comfyui = path.suffix.lower() == ".latent"
    format = format or ("comfyui" if is_comfyui else "jaxvae")
    if format != "comfyui":
        check_suffix(path)
    elif path.suffix != ".latent":
        raise ValueError(f"ComfyUI would not list {path}; end the name with .latent")
    return format


@dataclasses.dataclass(frozen=True)
class LatentWriter:
    """Writes a model's latents in one format. Those of other tools hold the mean alone, channels first."""

    vae: VAE
    format: LatentFormat = "jaxvae"

    def __post_init__(self) -> None:
        interop, config = interop_of(self.vae), self.vae.config
        is_known = {"comfyui": interop.comfyui, "musubi": interop.musubi and interop.musubi[0].fits(config)}
        if not is_known.get(self.format, True):
            raise ValueError(
                f"the format {self.format} is not known to hold the latents of this {self.vae.family}; use jaxvae's"
            )
        if self.format == "musubi" and (others := config.get(LOOK_ALIKES)):
            choices = " or ".join(f"--family {name}" for name in (self.vae.family, *others))
            raise ValueError(
                f"the weights fit several models, whose files musubi-tuner names differently; pass {choices}"
            )
        self._scaled(sample_latents(self.vae))  # A model that lacks its statistics says so now, not after the work.

    @functools.cached_property
    def encoder(self) -> str:
        """The fingerprint of the model's encoder. The weights must have been read before this is first used."""
        return fingerprint(self.vae)

    @property
    def version(self) -> object:
        """What the files depend on, apart from the encoder."""
        return self.format, self._scaled(sample_latents(self.vae)).round(4).tolist()

    def header(self, clip: Clip, frames: int, model: str, metadata: Mapping[str, str]) -> LatentHeader:
        """Returns the header for a clip's latents. `model` is the name by which the model was loaded."""
        shape = latent_shape(self.vae, frames, clip)
        return LatentHeader(clip, frames, self.vae.family, model, shape, metadata=metadata, encoder=self.encoder)

    def holds(self, metadata: Mapping[str, str], suffix: str) -> bool:
        """Tells whether a file is in this format, so that its reader would take it together with these files."""
        if self.format == "musubi":
            return (
                suffix == ".safetensors" and "width" in metadata and metadata.get("architecture") == self._musubi.name
            )
        return suffix == ".latent" if self.format == "comfyui" else suffix == ".safetensors" and VERSION_KEY in metadata

    def check_clip(self, source: Path, clip: Clip, frames: int) -> None:
        """Refuses a clip whose file the other tool could not use."""
        if self.format != "musubi":
            return
        if frames > 1 and self.vae.is_framewise:
            raise ValueError(f"{source} has {frames} frames, but musubi-tuner's {self._musubi.name} takes pictures")
        step, sides = min(_MUSUBI_STEP, 2 * self.vae.space_ratio), padded_shape(self.vae, 1, clip)[-3:-1]
        if any(side % step for side in sides):
            smaller = "x".join(str(max(side - side % step, step)) for side in (clip.height, clip.width))
            raise ValueError(
                f"{source} would be encoded at {sides[0]}x{sides[1]}, but musubi-tuner trains on multiples of {step}; "
                f"pass a size like --size {smaller}"
            )

    def stem(self, source: str) -> str:
        """Returns the part of a source's path that its files' names keep. musubi-tuner goes by the bare name."""
        return PurePosixPath(source).stem if self.format == "musubi" else source

    def name(self, source: str, index: int, header: LatentHeader, *, is_picture: bool) -> str:
        """Returns the path, within a cache, for a source's clip at an index."""
        if self.format != "musubi":
            return f"{source}{f'.{index:04d}' if index else ''}{self._ending}"
        first = round(float(header.metadata.get("start", 0)) * header.clip.rate)
        part = "" if is_picture or self.vae.is_framewise else f"_{first:05d}-{header.frames:03d}"
        height, width = padded_shape(self.vae, 1, header.clip)[-3:-1]
        return f"{self.stem(source)}{part}_{width:04d}x{height:04d}{self._ending}"

    def could_name(self, source: str, name: str) -> bool:
        """Tells whether `name` is a path that a clip of the source gets, and not that of a copy."""
        middle = r"(_\d+-\d+)?_\d+x\d+" if self.format == "musubi" else r"(\.\d{4,})?"
        stem, text = as_text(self.stem(source)), as_text(name)
        return text.startswith(stem) and bool(re.fullmatch(middle + re.escape(self._ending), text[len(stem) :]))

    def appending(self, path: Path, check: Callable[[Path], None]) -> AbstractContextManager[Append]:
        """Returns a context that takes a clip's raw latents a few frames at a time, as `latent_writer` does."""
        return latent_writer(path, frame_axes(self.vae), check) if self.format == "jaxvae" else self._whole(path, check)

    @contextmanager
    def _whole(self, path: Path, check: Callable[[Path], None]) -> Iterator[Append]:
        """Collects all the frames and then writes them, since with channels first none can be written earlier."""
        pieces: list[tuple[LatentHeader, ArrayLike]] = []
        check(path)
        yield lambda header, mean, logvar: pieces.append((header, np.array(mean)))
        means = np.concatenate([mean for _, mean in pieces])
        data = self._serialised(path, pieces[-1][0], means.reshape(*frame_axes(self.vae), *means.shape[1:]))
        with atomic_write(path) as draft:
            draft.write_bytes(data)
            check(path)

    def _serialised(self, path: Path, header: LatentHeader, mean: np.ndarray) -> bytes:
        values = storable(np.moveaxis(self._scaled(mean), -1, 1), header.dtype, path)
        # Other tools ignore these keys. `jaxvae decode` checks the model and restores the clip by them.
        facts = {"family": header.family, "scale": self._scale, "frames": header.frames, **vars(header.clip)}
        metadata = {**header.metadata, **{f"jaxvae_{name}": value for name, value in facts.items()}}
        metadata[ENCODER_KEY] = header.encoder
        tensors = {COMFYUI_TENSOR: values, COMFYUI_MARK: np.zeros(0, np.float32)}
        if self.format == "musubi":
            self.check_clip(path, header.clip, header.frames)
            size = (1, *values.shape[2:])[-3 if self._musubi.names_frames else -2 :]
            tensors = {f"latents_{'x'.join(map(str, size))}_{header.dtype}": values[0]}
            metadata |= {"architecture": self._musubi.name, "format_version": _MUSUBI_VERSION}
            metadata |= {"width": header.clip.width, "height": header.clip.height}
            metadata |= {"frame_count": header.frames} if header.frames > 1 else {}
        return save(tensors, as_metadata(metadata))

    @property
    def _musubi(self) -> Musubi:
        return interop_of(self.vae).musubi[0]

    @property
    def _ending(self) -> str:
        if self.format == "musubi":
            return f"_{self._musubi.suffix}.safetensors"
        return ".latent" if self.format == "comfyui" else ".safetensors"

    @property
    def _scale(self) -> LatentSpace | None:
        if self.format == "musubi":
            return self._musubi.scale
        return interop_of(self.vae).comfyui if self.format == "comfyui" else "raw"

    def _scaled(self, mean: np.ndarray) -> np.ndarray:
        return np.asarray(self.vae.normalize(mean.astype(np.float32))) if self._scale == "normalized" else mean
