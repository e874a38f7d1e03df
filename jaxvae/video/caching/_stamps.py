"""How a later run knows what an earlier one did: each file's metadata has a stamp, and there is no other record."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxvae.models import VAE
from jaxvae.video.paths import files_under

STAMP_KEY = "jaxvae_cache"


class Stamp(NamedTuple):
    """Digests of the source's name and of all that its latents depend on, and how many clips the source gives."""

    source: str
    contents: str
    clips: int

    def __str__(self) -> str:
        return " ".join(map(str, self))


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def model_digest(vae: VAE) -> str:
    """Of the encoder's weights, so that a model may move or get a new decoder and its latents stay valid."""
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(vae.encoder):
        weights.update(np.asarray(leaf).tobytes())
    return digest(weights.hexdigest(), dict(vae.config), vae.dtype.name, vae.precision)


class Existing:
    """What the output folder held when a run began.

    Attributes:
        stamps: Those of the files that a run wrote.
        others: The files that came from elsewhere.
    """

    def __init__(self, folder: Path) -> None:
        self.stamps: dict[Path, Stamp] = {}
        self.others: set[Path] = set()
        self._by_source = defaultdict[tuple[str, str], list[Path]](list)
        for path in files_under(folder):
            if path.suffix in (".safetensors", ".latent"):
                try:
                    self._add(path)
                except (SafetensorError, OSError):  # A damaged file counts as missing, but a link may lead to anything.
                    self.others.update([path] if path.is_symlink() else [])

    def complete(self, source: str, contents: str) -> list[Path]:
        """A source's files, if all of them are there and up to date."""
        paths = self._by_source.get((source, contents), [])
        return paths if paths and len(paths) == self.stamps[paths[0]].clips else []

    def _add(self, path: Path) -> None:
        with safe_open(path, framework="numpy") as file:
            stamp = (file.metadata() or {}).get(STAMP_KEY, "")
        match stamp.split():
            case [source, contents, clips] if clips.isdecimal():
                self.stamps[path] = Stamp(source, contents, int(clips))
                self._by_source[source, contents].append(path)
            case _:
                self.others.add(path)
