"""Runs `cache` over a folder: threads inspect the files and read them, the devices encode, and a thread writes."""

import dataclasses
import errno
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from jaxvae.files import remove_abandoned_drafts
from jaxvae.models import Posterior
from jaxvae.video._latent_formats import LatentWriter
from jaxvae.video._pictures import is_named_like_a_picture
from jaxvae.video._read import MediaSource, open_source
from jaxvae.video._threads import bounded_map, in_background, prefetch, thread_pool
from jaxvae.video.caching._encoding import BatchEncoder, ClipReader, Segment
from jaxvae.video.caching._jobs import CacheSettings, ClipJob, Draft, TooShort, check_fits_in_memory, excerpts
from jaxvae.video.caching._outputs import PROVENANCE_KEY, OutputFolder, settings_digests
from jaxvae.video.caching._sources import SourceFile, SourceFolder, digest, reason_for_skipping

_MOST_READERS = 32
_SPOILS_EVERY_FILE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_MUSUBI_VIDEO = re.compile(r".*_\d+-\d+(-\d+)?_\d+x\d+_[^_]+")


@dataclasses.dataclass
class CacheStats:
    """The counts of a run in this process.

    Attributes:
        sources: The videos and pictures in its shard.
        done: How many of them are dealt with. A source of several clips counts in parts.
        written: Latent files written.
        current: Latent files that were up to date.
        short: The sources that have too few frames, and the reason for each.
        failed: The sources that could not be read or encoded, and the reason for each.
        leftovers: Files from earlier runs on this folder that no source gives now. Pruning deletes them.
        kept: The other files from earlier runs: of sources that were skipped or are out of reach, or of other folders.
        mixed: The files that are still there and hold the latents of another encoder.
    """

    sources: int
    done: Fraction = Fraction(0)
    written: int = 0
    current: int = 0
    short: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    leftovers: list[Path] = dataclasses.field(default_factory=list)
    kept: list[Path] = dataclasses.field(default_factory=list)
    mixed: list[Path] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class CacheRun:
    """Brings an output folder, which is made if need be, up to date with this process's shard of the sources.

    Attributes:
        writer: The model, and the format of the files.
        encoder: The same model on this process's devices.
        model: The model's name, for the files.
        adopt: Takes every file that `cache` wrote in `folder` as made from these sources' folder.
        watch: Is called after each step, one call at a time from any thread, with a reason if a source was skipped.
    """

    inputs: SourceFolder
    folder: Path
    writer: LatentWriter
    encoder: BatchEncoder
    settings: CacheSettings
    model: str
    adopt: bool
    watch: Callable[[CacheStats, str | None], None]

    def __post_init__(self) -> None:
        inputs, writer = self.inputs, self.writer
        self.settings.check_suits(writer.vae)
        digests = settings_digests(writer, dataclasses.asdict(self.settings), self.encoder.tiles)
        self.outputs = outputs = OutputFolder(self.folder, inputs.folder, writer, digests, adopt=self.adopt)
        self.stats, self.lock = CacheStats(len(inputs.shard)), threading.Lock()
        self.untouched = set(outputs.cached)
        self.earlier: set[Path] = set()  # The earlier outputs of the sources that had work to do.
        self.drafts: dict[ClipReader, Draft] = {}
        self.by_digest = {digest(inputs.name(path)): path for path in inputs.media}
        # musubi-tuner reads a folder as videos or as pictures, and each reader fails on the other kind.
        self.holds_videos = any(map(_MUSUBI_VIDEO.fullmatch, outputs.names)) or not (
            outputs.names or all(map(is_named_like_a_picture, inputs.media))
        )
        # Where a format's names leave out the folder, the first source of a name has it, in whichever process.
        self.owners = {writer.stem(inputs.name(path)): path for path in reversed(inputs.media) if self._suits(path)}

    def run(self, *, prune: bool) -> CacheStats:
        """Encodes what is missing or out of date. With `prune`, it then deletes the leftovers."""
        self._check_one_encoder()
        self.folder.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(self.folder)
        if jax.process_count() > 1:  # None may write until all have listed the folder.
            multihost_utils.sync_global_devices("jaxvae cache")
        threads = min(os.cpu_count() or 1, _MOST_READERS)
        with (
            ExitStack() as last_to_end,
            thread_pool(threads) as inspectors,
            thread_pool(threads) as pool,
            prefetch(self.encoder.segments(self._jobs(inspectors, threads), pool, threads), 1) as segments,
            in_background(self._store, 2) as store_later,
            ExitStack() as first_to_end,
        ):
            last_to_end.callback(self._discard_drafts)
            # After Ctrl-C, the thread that waits for a batch would otherwise inspect every file that is up to date.
            first_to_end.callback(inspectors.shutdown, cancel_futures=True)
            for segment in segments:
                posteriors = []
                try:
                    if not all(reader.error for reader in segment.readers):
                        posteriors = self.encoder.encode(segment)
                except jax.errors.JaxRuntimeError as error:
                    self._fail_batch(segment, error)
                segment.sent = []
                store_later(segment, posteriors)
        return self._finish(prune=prune)

    def _check_one_encoder(self) -> None:
        """Refuses to add to latents of another encoder that this run could neither replace nor delete."""
        for path in sorted(self.outputs.of_other_encoders):
            if not self._is_ours(path):
                raise ValueError(
                    f"{path} holds the latents of another encoder than that of {self.model}, and is not known to be "
                    f"made from {self.inputs.folder}; choose another output, or if it is, pass --adopt"
                )

    def _jobs(self, pool: ThreadPoolExecutor, depth: int) -> Iterator[ClipJob]:
        for jobs in bounded_map(pool, self._inspect, self.inputs.shard, depth):
            yield from jobs

    def _store(self, segment: Segment, posteriors: list[Posterior]) -> None:
        """Appends a segment's latents to each clip's file, and finishes the files after the last segment."""
        try:
            latents = self.encoder.fetch(posteriors) if posteriors else None
        except jax.errors.JaxRuntimeError as error:
            self._fail_batch(segment, error)
        for index, (reader, read) in enumerate(zip(segment.readers, segment.reads, strict=True)):
            job = reader.job
            if segment.start == 0:
                self.drafts[reader] = Draft(self.writer, job, partial(self.outputs.check_replaceable, job.source))
            if (draft := self.drafts.get(reader)) is None:  # It failed in an earlier segment.
                continue
            try:
                frames = read.result()
                if reader.error:
                    raise reader.error
                assert latents is not None
                draft.append(frames, latents.mean[index], latents.logvar[index])
                if segment.is_last:
                    self.drafts.pop(reader).finish()
                    self._count(job.share, written=[job.target])
            except (ValueError, OSError) as error:
                reader.error = error
                self.drafts.pop(reader, None)
                draft.discard()
                self._skip(job.source.path, error, job.share)

    def _fail_batch(self, segment: Segment, error: jax.errors.JaxRuntimeError) -> None:
        """Fails a batch that does not fit on the devices. Any other failure of theirs ends the run."""
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise error
        reason = f"the device is out of memory. {self.encoder.memory_advice(segment)}"
        for reader in segment.readers:
            reader.error = reader.error or ValueError(f"{reader.job.source.path} cannot be encoded: {reason}")

    def _discard_drafts(self) -> None:
        while self.drafts:
            self.drafts.popitem()[1].discard()

    def _finish(self, *, prune: bool) -> CacheStats:
        """Sorts the files that the run did not touch. One whose source is not listed is the first process's to sort."""
        stats, shard, is_first = self.stats, set(self.inputs.shard), jax.process_index() == 0
        for path in sorted(self.untouched):
            provenance, name, _ = self.outputs.cached[path]
            source = self.by_digest.get(provenance.name)
            if source in shard:
                is_skipped = any(self.inputs.name(source) in names for names in (stats.short, stats.failed))
                is_leftover = path in self.earlier and not is_skipped
            elif source is None and is_first:
                # A name that is not valid Unicode was not stored whole, so it cannot be looked for.
                is_whole = digest(name) == provenance.name
                is_leftover = self.outputs.is_from_this_folder(provenance) and is_whole and self.inputs.is_gone(name)
            else:
                continue
            (stats.leftovers if is_leftover else stats.kept).append(path)
        for path in stats.leftovers if prune else []:
            self.outputs.delete(path)
        stats.mixed = sorted(self.outputs.of_other_encoders.intersection([*stats.kept, *stats.leftovers]))
        return stats

    def _is_ours(self, path: Path) -> bool:
        if (cached := self.outputs.cached.get(path)) is None:
            return False
        if self.outputs.is_from_this_folder(cached.provenance):
            return True
        with suppress(KeyError, ValueError, OSError):
            return path in self.outputs.files_of(self.inputs.open(self.by_digest[cached.provenance.name]))
        return False

    def _suits(self, path: Path) -> bool:
        has_one_kind = self.writer.format == "musubi" and not self.writer.vae.is_framewise
        return not has_one_kind or is_named_like_a_picture(path) != self.holds_videos

    def _inspect(self, path: Path) -> list[ClipJob]:
        """Returns the jobs that are left to do for a source."""
        try:
            if not self._suits(path):
                kind, others = ("picture", "videos") if self.holds_videos else ("video", "pictures")
                raise ValueError(
                    f"{path} is a {kind}, but {self.folder} is a cache of {others}, and musubi-tuner cannot "
                    f"read both from one folder; cache the {kind}s from a folder of their own into another output"
                )
            source = self.inputs.open(path)
            earlier = self.outputs.files_of(source)
            current = {
                file: provenance for file, provenance in earlier.items() if self.outputs.is_current(source, provenance)
            }
            if not all(provenance.folder for provenance in current.values()) and _was_read_otherwise(open_source(path)):
                current = {}
            is_complete = current and all(provenance.clips == len(current) for provenance in current.values())
            jobs = [] if is_complete else self._jobs_of(source)
            for file, provenance in current.items():
                self.outputs.bring_up_to_date(file, source, provenance)
        except (ValueError, OSError) as error:
            self._skip(path, error, Fraction(1))
            return []
        with self.lock:
            self.earlier.update(earlier.keys() - current.keys())
        left = [job for job in jobs if job.target not in current]
        self._count(1 - sum((job.share for job in left), Fraction(0)), current=current)
        return left

    def _jobs_of(self, source: SourceFile) -> list[ClipJob]:
        path, jobs = source.path, []
        if (owner := self.owners[self.writer.stem(source.name)]) != path:
            raise ValueError(f"{path} would get the same name as {owner} in this format; rename one of them")
        clips, is_picture = excerpts(open_source(path), self.settings), is_named_like_a_picture(path)
        if self.encoder.takes_whole_clips:
            check_fits_in_memory(clips[0])
        provenance = str(self.outputs.provenance(source, len(clips)))
        for index, excerpt in enumerate(clips):
            frames, start = excerpt.expected_frames, float(excerpt.timeline.seconds(excerpt.first))
            self.writer.check_clip(path, excerpt.clip, frames)
            if is_picture and frames > 1 and self.writer.format == "musubi":
                raise ValueError(f"{path} is animated, but musubi-tuner takes it for a picture; convert it to a video")
            metadata = {PROVENANCE_KEY: provenance, "source": source.name, "start": str(start)}
            header = self.writer.header(excerpt.clip, frames, self.model, metadata)
            header = dataclasses.replace(header, caption=source.caption, dtype=self.settings.dtype)
            target = self.folder / self.writer.name(source.name, index, header, is_picture=is_picture)
            self.outputs.check_replaceable(source, target)
            jobs.append(ClipJob(source, excerpt, header, target, Fraction(1, len(clips))))
        return jobs

    def _count(self, share: Fraction, *, written: Collection[Path] = (), current: Collection[Path] = ()) -> None:
        with self.lock:
            self.untouched.difference_update(written, current)
            self.stats.done += share
            self.stats.written += len(written)
            self.stats.current += len(current)
            self.watch(self.stats, None)

    def _skip(self, path: Path, error: Exception, share: Fraction) -> None:
        if isinstance(error, OSError) and error.errno in _SPOILS_EVERY_FILE:
            raise error
        reason = reason_for_skipping(path, error)
        skipped, name = self.stats.short if isinstance(error, TooShort) else self.stats.failed, self.inputs.name(path)
        with self.lock:
            is_new = name not in skipped
            skipped.setdefault(name, reason)
            self.stats.done += share
            self.watch(self.stats, reason if is_new else None)


def _was_read_otherwise(source: MediaSource) -> bool:
    """Tells whether the version that recorded no folder read a source otherwise: it ignored alpha and profiles."""
    return source.has_alpha or source.has_profile
