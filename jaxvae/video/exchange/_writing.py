"""Writes a clip's latents in a chosen format."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike
from safetensors.numpy import save

from jaxvae.families import record_of
from jaxvae.families.common.exchange import Exchange
from jaxvae.files import atomic_write
from jaxvae.models import VAE
from jaxvae.models.config import LOOK_ALIKES
from jaxvae.video._clip import Clip
from jaxvae.video._header import LatentHeader, as_metadata
from jaxvae.video.latents import Append, frame_axes, latent_shape, latent_writer, storable, store
from jaxvae.video.paths import check_output

Format = Literal["jaxvae", "comfyui", "musubi"]

COMFYUI_TENSOR = "latent_tensor"
COMFYUI_MARK = "latent_format_version_0"
"""An empty tensor. Without it, ComfyUI takes the values to be scaled as in Stable Diffusion 1.5."""

_MUSUBI_VERSION = "1.0.1"


def exchange_of(vae: VAE) -> Exchange:
    record = record_of(vae)
    return Exchange() if record is None else record.exchange


@dataclasses.dataclass(frozen=True)
class Writer:
    """A format of file for a model's latents. Those of other tools hold the mean alone, channels first."""

    vae: VAE
    format: Format = "jaxvae"

    def __post_init__(self) -> None:
        exchange = exchange_of(self.vae)
        if (self.format == "comfyui" and exchange.comfyui is None) or (self.format == "musubi" and not exchange.musubi):
            raise ValueError(f"the format {self.format} is not known to hold {self.vae.family} latents; use jaxvae's")
        if self.format == "musubi" and (others := self.vae.config.get(LOOK_ALIKES)):
            choices = " or ".join(f"--family {name}" for name in (self.vae.family, *others))
            raise ValueError(
                f"the weights fit several models, whose files musubi-tuner names differently; pass {choices}"
            )
        self._scaled(sample_latents(self.vae))  # A model that lacks its statistics says so now, not after the work.

    @property
    def version(self) -> object:
        """What the files depend on, apart from the encoder."""
        return self.format, self._scaled(sample_latents(self.vae)).round(4).tolist()

    def stem(self, source: str) -> str:
        """The part of a source's path that its files' names keep. musubi-tuner looks in one folder, by bare name."""
        return PurePosixPath(source).stem if self.format == "musubi" else source

    def name(self, source: str, index: int, header: LatentHeader, *, is_still: bool) -> str:
        """The path, within a cache, for a source's clip at an index."""
        if self.format != "musubi":
            number = f".{index:04d}" if index else ""
            return f"{source}{number}{'.latent' if self.format == 'comfyui' else '.safetensors'}"
        first = round(float(header.notes["start"]) * header.clip.rate)
        part = "" if is_still else f"_{first:05d}-{header.frames:03d}"
        size, suffix = f"{header.clip.width:04d}x{header.clip.height:04d}", exchange_of(self.vae).musubi[0].suffix
        return f"{self.stem(source)}{part}_{size}_{suffix}.safetensors"

    def appending(self, path: Path, clip: Clip, model: str) -> AbstractContextManager[Append]:
        """Takes a clip's latents a few frames at a time, as `latent_writer` does."""
        if self.format == "jaxvae":
            return latent_writer(path, clip, family=self.vae.family, model=model, frame_axes=frame_axes(self.vae))
        return self._gathering(path, clip, model)

    @contextmanager
    def _gathering(self, path: Path, clip: Clip, model: str) -> Iterator[Append]:
        """With channels first, nothing can be written until every frame is known."""
        pieces: list[tuple[ArrayLike, int]] = []
        yield lambda latents, frames: pieces.append((latents, frames))
        frames = pieces[-1][1]
        header = LatentHeader(clip, frames, self.vae.family, model, latent_shape(self.vae, frames, clip))
        self.write(path, header, np.concatenate([latents for latents, _ in pieces]).reshape(header.shape))

    def write(self, path: Path, header: LatentHeader, mean: np.ndarray, logvar: np.ndarray | None = None) -> None:
        """Takes raw latents in the shape that the header states."""
        if self.format == "jaxvae":
            return store(path, header, mean, logvar)
        values = storable(np.moveaxis(self._scaled(mean), -1, 1), header.dtype, path)
        # Other tools ignore these keys. `jaxvae decode` restores the clip from them.
        facts = {"frames": header.frames, **vars(header.clip)}
        metadata = {**header.notes, **{f"jaxvae_{name}": value for name, value in facts.items()}}
        tensors = {COMFYUI_TENSOR: values, COMFYUI_MARK: np.zeros(0, np.float32)}
        if self.format == "musubi":
            if len(values) != 1:
                raise ValueError(f"{path} cannot hold {len(values)} frames: musubi-tuner takes pictures for this model")
            architecture = exchange_of(self.vae).musubi[0]
            size = (1, *values.shape[2:])[-3 if architecture.names_frames else -2 :]
            tensors = {f"latents_{'x'.join(map(str, size))}_{header.dtype}": values[0]}
            metadata |= {"architecture": architecture.name, "format_version": _MUSUBI_VERSION}
            metadata |= {"width": header.clip.width, "height": header.clip.height}
            metadata |= {"frame_count": header.frames} if header.frames > 1 else {}
        check_output(path)
        with atomic_write(path) as draft:
            draft.write_bytes(save(tensors, as_metadata(metadata)))

    @property
    def _is_normalized(self) -> bool:
        exchange = exchange_of(self.vae)
        if self.format == "musubi":
            return exchange.musubi[0].scale == "normalized"
        return self.format == "comfyui" and exchange.comfyui == "normalized"

    def _scaled(self, mean: np.ndarray) -> np.ndarray:
        return np.asarray(self.vae.normalize(mean.astype(np.float32))) if self._is_normalized else mean


def sample_latents(vae: VAE) -> np.ndarray:
    """The latents of a small picture, all 1."""
    return np.ones(latent_shape(vae, 1, Clip(2 * vae.space_ratio, 2 * vae.space_ratio)), np.float32)
