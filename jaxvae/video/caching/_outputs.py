"""The output folder may hold anything. This module decides which of its files a run may replace or delete."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from jaxvae.video._fingerprints import are_other_encoders
from jaxvae.video._header import ENCODER_KEY, read_metadata, update_metadata
from jaxvae.video._paths import files_under
from jaxvae.video.caching._stamps import STAMP_KEY, SourceFile, Stamp, digest, read_stamp
from jaxvae.video.exchange import Writer


class Cached(NamedTuple):
    """What a file that `cache` wrote says of itself. `source` is the path of its source below the source's folder."""

    stamp: Stamp
    source: str
    caption: str


class Outputs:
    """The latent files of one format that an output folder held when a run began.

    Args:
        folder: The output folder.
        sources: The folder that the run reads.
        writer: The model, and the format of the files.
        versions: The digests that stand for the model and the options. New stamps get the first.
        adopt: Takes every file that `cache` wrote here as made from `sources`.

    Attributes:
        cached: The files that `cache` wrote, and that still have the names that it gave them.
        of_other_encoders: The files whose latents are known to come from another encoder, whoever wrote them.
        names: The names of the files at the top of the folder, whoever wrote them.
    """

    def __init__(self, folder: Path, sources: Path, writer: Writer, versions: list[str], *, adopt: bool) -> None:
        self.folder, self._writer, self._versions, self._adopt = folder, writer, versions, adopt
        self._sources = digest(os.path.realpath(sources))
        self.cached: dict[Path, Cached] = {}
        self.of_other_encoders: set[Path] = set()
        self.names: list[str] = []
        self._by_name = defaultdict[str, list[Path]](list)
        for path in files_under(folder) if folder.is_dir() else []:
            metadata = read_metadata(path) if path.suffix in (".safetensors", ".latent") else None
            if metadata is not None and writer.holds(metadata, path.suffix):
                self._add(path, metadata)

    def stamp(self, source: SourceFile, clips: int) -> Stamp:
        return Stamp(digest(source.name), source.contents(self._versions[0]), clips, self._sources, source.data())

    def files_of(self, source: SourceFile) -> dict[Path, Stamp]:
        """Returns the files that can be shown to be earlier outputs for a source."""
        files = {path: self.cached[path] for path in self._by_name.get(digest(source.name), [])}
        return {path: file.stamp for path, file in files.items() if self._is_of(source, file.stamp, file.caption)}

    def is_from_this_folder(self, stamp: Stamp) -> bool:
        return self._adopt or stamp.folder == self._sources

    def is_current(self, source: SourceFile, stamp: Stamp, caption: str | None = None) -> bool:
        return any(stamp.contents == source.contents(version, caption) for version in self._versions)

    def bring_up_to_date(self, path: Path, source: SourceFile, stamp: Stamp) -> None:
        """Records the folder and the encoder in a file whose latents are current, if it is old or its source moved."""
        if stamp.folder != self._sources:
            update_metadata(path, {STAMP_KEY: str(self.stamp(source, stamp.clips)), ENCODER_KEY: self._writer.encoder})

    def check_replaceable(self, source: SourceFile, target: Path) -> None:
        """Refuses a target that now holds anything but an empty file or an earlier output for the source."""
        if not os.path.lexists(target) or (target.is_file() and target.stat().st_size == 0):
            return
        stamp, caption = read_stamp(target)
        if stamp is not None and stamp.name == digest(source.name) and self._is_of(source, stamp, caption):
            return
        if stamp is None:
            reason = "which cache did not write; move that away"
        elif stamp.name != digest(source.name):
            reason = "which was made from another source; move that away"
        elif stamp.folder:
            reason = "which was made from another folder; choose another output, or if this folder moved, pass --adopt"
        else:
            reason = (
                "which an earlier version of jaxvae made from another file, or with other options or --dtype; "
                "run once as it was made, or pass --adopt to replace it"
            )
        raise ValueError(f"{source.path} would replace {target}, {reason}")

    def delete(self, path: Path) -> None:
        """Deletes one of `cached`, unless it has been replaced since the run began."""
        if read_stamp(path)[0] == self.cached[path].stamp:
            path.unlink()
        self.of_other_encoders.discard(path)

    def _is_of(self, source: SourceFile, stamp: Stamp, caption: str) -> bool:
        if self.is_from_this_folder(stamp):
            return True
        if stamp.folder:
            return stamp.data == source.data()
        return self.is_current(source, stamp) or self.is_current(source, stamp, caption)

    def _add(self, path: Path, metadata: dict[str, str]) -> None:
        encoder, family = metadata.get(ENCODER_KEY, ""), metadata.get("family", self._writer.vae.family)
        if are_other_encoders(encoder, self._writer.encoder) if encoder else family != self._writer.vae.family:
            self.of_other_encoders.add(path)
        if path.parent == self.folder:
            self.names.append(path.name)
        stamp, source = Stamp.parse(metadata.get(STAMP_KEY, "")), metadata.get("source", "")
        if stamp and self._writer.could_name(source, path.relative_to(self.folder).as_posix()):
            # Only a stamp without a folder needs the caption, which would take memory for every file.
            self.cached[path] = Cached(stamp, source, "" if stamp.folder else metadata.get("caption", ""))
            self._by_name[stamp.name].append(path)
