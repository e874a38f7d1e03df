"""Serves a folder of latent files as a data set."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxvae.video._fingerprints import are_other_encoders
from jaxvae.video._header import ENCODER_KEY, LOGVAR, MEAN, VERSION_KEY, read_metadata
from jaxvae.video._latents import LEAST_LOGVAR, LatentReader
from jaxvae.video._paths import PathLike, files_under


class LatentDataset:
    """The latent files under a folder, such as `jaxvae cache` writes, in the natural order of their paths.

    It has `len` and indexing, keeps no file open and can be pickled, so Grain and PyTorch's `DataLoader` take it as it
    is. An example is a dict:

    - `mean`, `logvar`: raw latents, `(time, height, width, channels)` in float32, whatever dtype is stored. A file
      without a log-variance gives -30, the least that a posterior has.
    - `caption`: its text, or "".
    - `source`, `start`: the video's path below the folder that was cached, or "", and the clip's start in seconds.
    - `frames`, `height`, `width`, `rate`: the clip's, in pixels and frames per second.

    Making one reads every file's header, and refuses a folder that holds the latents of several encoders. Safetensors
    files that hold something else, such as weights or text embeddings, are left out.

    Args:
        folder: The folder, which is searched at any depth.
        any_encoder: Serves the latents of several encoders together, for encoders that share one latent space.

    Attributes:
        paths: The files, by index.
    """

    def __init__(self, folder: PathLike, *, any_encoder: bool = False) -> None:
        self.folder = Path(folder)
        self.paths: list[Path] = []
        self._any_encoder, self._encoders = any_encoder, dict[_EncoderId, Path]()
        for path in files_under(self.folder):
            if path.suffix.lower() == ".safetensors":
                metadata = read_metadata(path)
                if metadata is None or VERSION_KEY in metadata:  # A damaged file raises an error when it is indexed.
                    self.paths.append(path)
                if metadata and VERSION_KEY in metadata:
                    self._encoders.setdefault(_EncoderId.of(metadata), path)
        if not self.paths:
            raise ValueError(f"{folder} holds no latent files; `jaxvae cache VIDEOS {folder}` makes them")
        if not any_encoder:
            _check_one_encoder(self._encoders)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        reader = self._open(index)
        header, mean = reader.header, np.stack(list(reader._frames(MEAN)))
        return {
            "mean": mean,
            "logvar": np.stack(list(reader._frames(LOGVAR))) if header.has_logvar else np.full_like(mean, LEAST_LOGVAR),
            "caption": header.caption,
            "source": header.metadata.get("source", ""),
            "start": float(header.metadata.get("start", 0)),
            "frames": header.frames,
            "height": header.clip.height,
            "width": header.clip.width,
            "rate": float(header.clip.rate),
        }

    def __repr__(self) -> str:
        """Returns the same text for the same folder, since Grain compares it when it restores a loader's place."""
        return f"LatentDataset({str(self.folder)!r})"

    def batches(self, batch_size: int, *, seed: int | None = None, drop_remainder: bool = False) -> list[list[int]]:
        """Returns one epoch's indices, in batches whose latents have one shape. It reads every file's header.

        Args:
            batch_size: Examples in a batch.
            seed: Shuffles the examples and the batches, alike in every process. Without it they stay in order.
            drop_remainder: Leaves out the last batch of each shape, if it is short.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size={batch_size} must be at least 1")

        random = np.random.default_rng(seed)

        def order(count: int) -> list[int]:
            return list(range(count)) if seed is None else random.permutation(count).tolist()

        alike = defaultdict(list)
        for index in order(len(self)):
            alike[self._open(index).header.shape].append(index)
        batches = [group[at : at + batch_size] for group in alike.values() for at in range(0, len(group), batch_size)]
        batches = [batch for batch in batches if len(batch) == batch_size or not drop_remainder]
        return [batches[index] for index in order(len(batches))]

    def _open(self, index: int) -> LatentReader:
        """Opens a file, which may have been made again with another encoder since the folder was listed."""
        reader = LatentReader(self.paths[index])
        encoder = _EncoderId.of(reader.header.metadata)
        if not self._any_encoder and encoder not in self._encoders:
            _check_one_encoder({**self._encoders, encoder: reader.path})
        return reader


class _EncoderId(NamedTuple):
    """What a file says of the model that encoded it. The fingerprint and the model's name may be empty."""

    family: str
    model: str
    fingerprint: str

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Self:
        return cls(*(metadata.get(key, "") for key in ("family", "model", ENCODER_KEY)))


def _check_one_encoder(encoders: Mapping[_EncoderId, Path]) -> None:
    """Compares fingerprints. A file that has none is judged by its family and by the name of its model."""
    known = [encoder for encoder in encoders if encoder.fingerprint]
    names = {encoder.model for encoder in known}
    for encoder, path in encoders.items():
        first = known[0] if known else next(iter(encoders))
        if encoder.fingerprint:
            differs, relation = (
                are_other_encoders(encoder.fingerprint, first.fingerprint),
                "come from different encoders",
            )
        else:
            differs = encoder.family != first.family or bool(known and encoder.model and encoder.model not in names)
            relation = "name different models, and the second has no fingerprint of its encoder"
        if differs:
            raise ValueError(
                f"{encoders[first]} ({first.model or first.family}) and {path} ({encoder.model or encoder.family}) "
                f"{relation}. Encode one of them again or move it away; if the two share one latent space, pass "
                "any_encoder=True"
            )
    if not known and len(models := sorted({encoder.model for encoder in encoders} - {""})) > 1:
        warnings.warn(
            f"the latent files name the models {', '.join(models)}, and have no fingerprints to show that those are "
            "one encoder; `jaxvae cache` adds them",
            stacklevel=3,
        )
