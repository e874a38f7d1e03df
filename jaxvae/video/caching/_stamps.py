"""A later run knows what an earlier one did from a stamp in each file's metadata. There is no other record."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxvae.runtime.config import LOOK_ALIKES
from jaxvae.video._header import MAX_HEADER_BYTES, read_metadata
from jaxvae.video._paths import check_input
from jaxvae.video.exchange import Writer

STAMP_KEY = "jaxvae_cache"
_STAMP_IN_JSON = re.compile(rf'"{STAMP_KEY}": ?"([0-9a-f ]+)"'.encode())


class Stamp(NamedTuple):
    """A stamp says what a latent file was made from. All its fields but `clips` are digests.

    Attributes:
        name: Of the source's path below its folder.
        contents: Of all that the latents depend on: the model, the options, and the source's size, time and caption.
        clips: How many clips the source gives.
        folder: Of the real path of the source's folder. An old stamp ends before this field.
        data: Of the source's bytes and caption, by which it is recognised after its folder has moved.
    """

    name: str
    contents: str
    clips: int
    folder: str = ""
    data: str = ""

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match text.split():
            case [name, contents, clips, *rest] if clips.isdecimal() and len(rest) in (0, 2):
                return cls(name, contents, int(clips), *rest)
        return None


@dataclasses.dataclass
class SourceFile:
    """A video or picture as a run finds it. `name` is its path below the folder."""

    path: Path
    name: str
    status: os.stat_result
    caption: str
    _data: str = ""

    def contents(self, version: str, caption: str | None = None) -> str:
        """Returns the digest for `Stamp.contents`, with its own caption or with another."""
        caption = self.caption if caption is None else caption
        return digest(version, self.status.st_size, self.status.st_mtime_ns, caption)

    def data(self) -> str:
        """Returns the digest for `Stamp.data`. The first call reads the whole file."""
        if not self._data:
            check_input(self.path)
            with self.path.open("rb") as file:
                self._data = digest(hashlib.file_digest(file, "sha256").hexdigest(), self.caption)
        return self._data


def read_stamp(path: Path) -> tuple[Stamp | None, str]:
    """Returns a file's stamp and caption. The stamp of a file that was cut short is found in what is left."""
    if (metadata := read_metadata(path)) is not None:
        return Stamp.parse(metadata.get(STAMP_KEY, "")), metadata.get("caption", "")
    if not path.is_file():
        return None, ""
    with path.open("rb") as file:
        found = _STAMP_IN_JSON.search(file.read(MAX_HEADER_BYTES))
    return Stamp.parse(found[1].decode()) if found else None, ""


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def versions(writer: Writer, settings: Mapping[str, object], tiles: object) -> list[str]:
    """Returns the digests that stand for the model and the options in stamps. New stamps get the first.

    They cover the encoder's weights, so that a model may move or get a new decoder and its latents stay valid.
    """
    vae, weights = writer.vae, hashlib.sha256()
    for leaf in jax.tree.leaves(vae.encoder):
        weights.update(np.asarray(leaf).tobytes())
    configs = [{name: value for name, value in vae.config.items() if name != LOOK_ALIKES}]
    if "sample_size" in vae.config and not tiles:  # Only tiles depend on it. Old stamps have 32 for a bare file.
        configs.append(configs[0] | {"sample_size": 32})
    models = (digest(weights.hexdigest(), config, vae.dtype.name, vae.precision) for config in configs)
    return [digest(model, settings, writer.version, tiles) for model in models]
