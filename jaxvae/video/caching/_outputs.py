"""Decides which files in the output folder, which may hold anything, a run may replace or delete.

Each latent file's metadata holds its provenance. That is the only record of what earlier runs did.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxvae.runtime.config import LOOK_ALIKES
from jaxvae.video._fingerprints import are_other_encoders
from jaxvae.video._header import ENCODER_KEY, MAX_HEADER_BYTES, read_metadata, update_metadata
from jaxvae.video._latent_formats import LatentWriter
from jaxvae.video._paths import files_under
from jaxvae.video.caching._sources import SourceFile, digest

PROVENANCE_KEY = "jaxvae_cache"
_PROVENANCE_IN_JSON = re.compile(rf'"{PROVENANCE_KEY}": ?"([0-9a-f ]+)"'.encode())


class Provenance(NamedTuple):
    """Says what a latent file was made from. All its fields but `clips` are digests.

    Attributes:
        name: Covers the source's path below its folder.
        contents: Covers what the latents depend on: the model, the options, and the source's size, time and caption.
        clips: How many clips the source gives.
        folder: Covers the real path of the source's folder. Earlier versions wrote neither this field nor the next.
        data: Covers the source's bytes and caption, by which it is recognised after its folder has moved.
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


def read_provenance(path: Path) -> tuple[Provenance | None, str]:
    """Returns a file's provenance and caption. In a file that was cut short, it looks through what is left."""
    if (metadata := read_metadata(path)) is not None:
        return Provenance.parse(metadata.get(PROVENANCE_KEY, "")), metadata.get("caption", "")
    if not path.is_file():
        return None, ""
    with path.open("rb") as file:
        found = _PROVENANCE_IN_JSON.search(file.read(MAX_HEADER_BYTES))
    return Provenance.parse(found[1].decode()) if found else None, ""


def settings_digests(writer: LatentWriter, settings: Mapping[str, object], tiles: object) -> list[str]:
    """Returns the digests that stand for the model and the options. New files get the first.

    They cover the encoder's weights, so that a model may move or get a new decoder and its latents stay valid.
    """
    vae, weights = writer.vae, hashlib.sha256()
    for leaf in jax.tree.leaves(vae.encoder):
        weights.update(np.asarray(leaf).tobytes())
    configs = [{name: value for name, value in vae.config.items() if name != LOOK_ALIKES}]
    if "sample_size" in vae.config and not tiles:  # Only tiles depend on it. Old files have 32 for a bare checkpoint.
        configs.append(configs[0] | {"sample_size": 32})
    models = (digest(weights.hexdigest(), config, vae.dtype.name, vae.precision) for config in configs)
    return [digest(model, settings, writer.version, tiles) for model in models]


class CachedFile(NamedTuple):
    """What a file that `cache` wrote says of itself. `source` is the path of its source below the source's folder."""

    provenance: Provenance
    source: str
    caption: str


class OutputFolder:
    """The latent files of one format that an output folder held when a run began.

    Args:
        folder: The output folder.
        sources: The folder that the run reads.
        writer: The model, and the format of the files.
        digests: The digests that stand for the model and the options. New files get the first.
        adopt: Takes every file that `cache` wrote here as made from `sources`.

    Attributes:
        cached: The files that `cache` wrote, and that still have the names that it gave them.
        of_other_encoders: The files whose latents are known to come from another encoder, whoever wrote them.
        names: The names of the files at the top of the folder, whoever wrote them.
    """

    def __init__(self, folder: Path, sources: Path, writer: LatentWriter, digests: list[str], *, adopt: bool) -> None:
        self.folder, self._writer, self._digests, self._adopt = folder, writer, digests, adopt
        self._sources = digest(os.path.realpath(sources))
        self.cached: dict[Path, CachedFile] = {}
        self.of_other_encoders: set[Path] = set()
        self.names: list[str] = []
        self._by_name = defaultdict[str, list[Path]](list)
        for path in files_under(folder) if folder.is_dir() else []:
            metadata = read_metadata(path) if path.suffix in (".safetensors", ".latent") else None
            if metadata is not None and writer.holds(metadata, path.suffix):
                self._add(path, metadata)

    def provenance(self, source: SourceFile, clips: int) -> Provenance:
        return Provenance(digest(source.name), source.contents(self._digests[0]), clips, self._sources, source.data())

    def files_of(self, source: SourceFile) -> dict[Path, Provenance]:
        """Returns the files that can be shown to be earlier outputs for a source."""
        files = {path: self.cached[path] for path in self._by_name.get(digest(source.name), [])}
        return {
            path: file.provenance for path, file in files.items() if self._is_of(source, file.provenance, file.caption)
        }

    def is_from_this_folder(self, provenance: Provenance) -> bool:
        return self._adopt or provenance.folder == self._sources

    def is_current(self, source: SourceFile, provenance: Provenance, caption: str | None = None) -> bool:
        return any(provenance.contents == source.contents(version, caption) for version in self._digests)

    def bring_up_to_date(self, path: Path, source: SourceFile, provenance: Provenance) -> None:
        """Records the folder and the encoder in a file whose latents are current, if it is old or its source moved."""
        if provenance.folder != self._sources:
            update_metadata(
                path,
                {PROVENANCE_KEY: str(self.provenance(source, provenance.clips)), ENCODER_KEY: self._writer.encoder},
            )

    def check_replaceable(self, source: SourceFile, target: Path) -> None:
        """Refuses a target that now holds anything but an empty file or an earlier output for the source."""
        if not os.path.lexists(target) or (target.is_file() and target.stat().st_size == 0):
            return
        provenance, caption = read_provenance(target)
        if (
            provenance is not None
            and provenance.name == digest(source.name)
            and self._is_of(source, provenance, caption)
        ):
            return
        if provenance is None:
            reason = "which cache did not write; move that away"
        elif provenance.name != digest(source.name):
            reason = "which was made from another source; move that away"
        elif provenance.folder:
            reason = "which was made from another folder; choose another output, or if this folder moved, pass --adopt"
        else:
            reason = (
                "which an earlier version of jaxvae made from another file, or with other options or --dtype; "
                "run once as it was made, or pass --adopt to replace it"
            )
        raise ValueError(f"{source.path} would replace {target}, {reason}")

    def delete(self, path: Path) -> None:
        """Deletes one of `cached`, unless it has been replaced since the run began."""
        if read_provenance(path)[0] == self.cached[path].provenance:
            path.unlink()
        self.of_other_encoders.discard(path)

    def _is_of(self, source: SourceFile, provenance: Provenance, caption: str) -> bool:
        if self.is_from_this_folder(provenance):
            return True
        if provenance.folder:
            return provenance.data == source.data()
        return self.is_current(source, provenance) or self.is_current(source, provenance, caption)

    def _add(self, path: Path, metadata: dict[str, str]) -> None:
        encoder, family = metadata.get(ENCODER_KEY, ""), metadata.get("family", self._writer.vae.family)
        if are_other_encoders(encoder, self._writer.encoder) if encoder else family != self._writer.vae.family:
            self.of_other_encoders.add(path)
        if path.parent == self.folder:
            self.names.append(path.name)
        provenance, source = Provenance.parse(metadata.get(PROVENANCE_KEY, "")), metadata.get("source", "")
        if provenance and self._writer.could_name(source, path.relative_to(self.folder).as_posix()):
            # Only a provenance without a folder needs the caption, which would take memory for every file.
            self.cached[path] = CachedFile(provenance, source, "" if provenance.folder else metadata.get("caption", ""))
            self._by_name[provenance.name].append(path)
