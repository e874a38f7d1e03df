"""A folder of latent files, as a data set."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxvae.video._header import LOGVAR, MEAN
from jaxvae.video.latents import LEAST_LOGVAR, LatentReader
from jaxvae.video.paths import PathLike, files_under


class LatentDataset:
    """The latent files under a folder, such as `jaxvae cache` writes, in the natural order of their paths.

    It has `len` and indexing, keeps no file open and can be pickled, so Grain and PyTorch's `DataLoader` take it as it
    is. An example is a dict:

    - `mean`, `logvar`: raw latents, `(time, height, width, channels)` in float32, whatever dtype is stored. A file
      without a log-variance gives -30, the least that a posterior has.
    - `caption`: its text, or "".
    - `source`, `start`: the video's path below the folder that was cached, or "", and the clip's start in seconds.
    - `frames`, `height`, `width`, `rate`: the clip's, in pixels and frames per second.

    Attributes:
        paths: The files, by index.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.paths: list[Path] = [path for path in files_under(self.folder) if path.suffix.lower() == ".safetensors"]
        if not self.paths:
            raise ValueError(f"{folder} holds no latent files; `jaxvae cache VIDEOS {folder}` makes them")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        reader = LatentReader(self.paths[index])
        header, mean = reader.header, np.stack(list(reader._frames(MEAN)))
        return {
            "mean": mean,
            "logvar": np.stack(list(reader._frames(LOGVAR))) if header.has_logvar else np.full_like(mean, LEAST_LOGVAR),
            "caption": header.caption,
            "source": header.notes.get("source", ""),
            "start": float(header.notes.get("start", 0)),
            "frames": header.frames,
            "height": header.clip.height,
            "width": header.clip.width,
            "rate": float(header.clip.rate),
        }

    def __repr__(self) -> str:
        """Grain compares it when it restores a loader's place."""
        return f"LatentDataset({str(self.folder)!r})"

    def batches(self, batch_size: int, *, seed: int | None = None, drop_remainder: bool = False) -> list[list[int]]:
        """One epoch's indices, in batches whose latents have one shape. It reads every file's header.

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
            alike[LatentReader(self.paths[index]).header.shape].append(index)
        batches = [group[at : at + batch_size] for group in alike.values() for at in range(0, len(group), batch_size)]
        batches = [batch for batch in batches if len(batch) == batch_size or not drop_remainder]
        return [batches[index] for index in order(len(batches))]
