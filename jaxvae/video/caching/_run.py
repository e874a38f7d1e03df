"""One run over a folder: threads look at the files and read them, the devices encode, and a thread writes."""

import dataclasses
import errno
import math
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxvae.models import Posterior
from jaxvae.video._header import LatentHeader
from jaxvae.video._read import open_source
from jaxvae.video.caching._encoding import Batch, Encoder
from jaxvae.video.caching._inputs import Inputs
from jaxvae.video.caching._jobs import Job, Settings, TooShort, excerpts
from jaxvae.video.caching._stamps import STAMP_KEY, Existing, Stamp, digest, model_digest
from jaxvae.video.exchange import Writer
from jaxvae.video.latents import latent_shape
from jaxvae.video.overlap import ahead, behind, in_order, workers

_MOST_READERS = 32
_SPOILS_EVERY_FILE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclasses.dataclass
class Tally:
    """How a run stands in this process.

    Attributes:
        sources: The videos and pictures in its share.
        done: How many of them are dealt with. A source of several clips counts in parts.
        written: Latent files written.
        current: Latent files that were up to date.
        short: The sources that have too few frames, and the reason for each.
        failed: Those that could not be read or encoded, likewise.
        leftovers: Files from earlier runs that no source gives now.
    """

    sources: int
    done: Fraction = Fraction(0)
    written: int = 0
    current: int = 0
    short: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    leftovers: list[Path] = dataclasses.field(default_factory=list)


def cache(
    inputs: Inputs,
    folder: Path,
    writer: Writer,
    settings: Settings,
    *,
    model: str,
    mesh: Mesh | None,
    per_device: int,
    options: Mapping[str, Any],
    watch: Callable[[Tally, str | None], None],
) -> Tally:
    """Brings `folder` up to date with this process's share of `inputs`.

    Args:
        inputs: The sources.
        folder: Made if need be.
        writer: The model, and the format of the files.
        settings: Which clips each source gives.
        model: The model's name, for the files.
        mesh: Of this process's devices.
        per_device: Clips in a batch, for each device along the mesh's batch axis.
        options: More keywords for `vae.encode`.
        watch: Called from any thread, one call at a time, after each step; with a reason if a source was skipped.
    """
    settings.check_suits(writer.vae)
    folder.mkdir(parents=True, exist_ok=True)
    for draft in list(folder.rglob(".jaxvae-*.partial")):  # A killed run leaves the one that it was writing.
        shutil.rmtree(draft, ignore_errors=True)
    version = digest(model_digest(writer.vae), dataclasses.asdict(settings), writer.version, options.get("tiles"))
    run = _Run(inputs, folder, writer, settings, model, version, watch)
    if jax.process_count() > 1:  # None may write until all have tidied up.
        multihost_utils.sync_global_devices("jaxvae cache")
    encoder = Encoder(writer.vae, mesh, per_device, options)
    readers = min(os.cpu_count() or 1, _MOST_READERS)
    with (
        workers(readers) as lookers,
        workers(readers) as pool,
        ahead(encoder.batches(run.jobs(lookers, readers), pool, readers, whole=settings.frames is None), 1) as batches,
        behind(run.store, 2) as store_later,
        ExitStack() as first_to_end,
    ):
        # After Ctrl-C, the thread that waits for a batch would otherwise look through every file that is up to date.
        first_to_end.callback(lookers.shutdown, cancel_futures=True)
        for batch in batches:
            try:
                posteriors = encoder.encode(batch.pixels)
            except jax.errors.JaxRuntimeError as error:
                run.lose(batch, error)
            else:
                store_later(dataclasses.replace(batch, pixels=None), encoder, posteriors)
    return run.finish()


class _Run:
    def __init__(
        self,
        inputs: Inputs,
        folder: Path,
        writer: Writer,
        settings: Settings,
        model: str,
        version: str,
        watch: Callable[[Tally, str | None], None],
    ) -> None:
        self.inputs, self.folder, self.writer, self.settings = inputs, folder, writer, settings
        self.model, self.version, self.watch = model, version, watch
        self.share = inputs.share
        self.existing, self.tally, self.lock = Existing(folder), Tally(len(self.share)), threading.Lock()
        self.outdated = set(self.existing.stamps)
        # Where a format's names leave out the folder, the first source of a name has it, in whichever process.
        self.owners = {writer.stem(inputs.name(path)): path for path in reversed(inputs.media)}

    def jobs(self, pool: ThreadPoolExecutor, depth: int) -> Iterator[Job]:
        for jobs in in_order(pool, self._look_at, self.share, depth):
            yield from jobs

    def store(self, batch: Batch, encoder: Encoder, posteriors: list[Posterior]) -> None:
        try:
            latents = encoder.fetch(posteriors) if posteriors else None
        except jax.errors.JaxRuntimeError as error:
            return self.lose(batch, error)
        for index, (job, read) in enumerate(zip(batch.jobs, batch.reads, strict=True)):
            try:
                header = read.result()
                assert latents is not None
                self._write(job.target, header, latents.mean[index], latents.logvar[index])
            except (ValueError, OSError) as error:
                self._skip(job.excerpt.source.path, error, job.share)
            else:
                self._count(job.share, written=[job.target])

    def lose(self, batch: Batch, error: jax.errors.JaxRuntimeError) -> None:
        """Skips a batch that does not fit on the devices. Any other failure of theirs ends the run."""
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise error
        reason = "the device is out of memory; lower --batch, --frames or --size"
        for job in batch.jobs:
            path = job.excerpt.source.path
            self._skip(path, ValueError(f"{path} cannot be encoded: {reason}"), job.share)

    def finish(self) -> Tally:
        """A file whose source is gone is the first process's to report."""
        known, mine = ({digest(self.inputs.name(path)) for path in paths} for paths in (self.inputs.media, self.share))
        for path in sorted(self.outdated):
            source = self.existing.stamps[path].source
            if source in mine or (source not in known and jax.process_index() == 0):
                self.tally.leftovers.append(path)
        return self.tally

    def _look_at(self, path: Path) -> list[Job]:
        """The jobs that are left to do for a source."""
        try:
            name, status, caption = self.inputs.name(path), path.stat(), self.inputs.caption(path)
            identity, contents = digest(name), digest(self.version, status.st_size, status.st_mtime_ns, caption)
            if files := self.existing.complete(identity, contents):
                self._count(Fraction(1), current=files)
                return []
            jobs = self._jobs_of(path, caption, identity, contents)
        except (ValueError, OSError) as error:
            self._skip(path, error, Fraction(1))
            return []
        stamp = Stamp(identity, contents, len(jobs))
        current = {job.target for job in jobs if self.existing.stamps.get(job.target) == stamp}
        self._count(Fraction(len(current), len(jobs)), current=current)
        return [job for job in jobs if job.target not in current]

    def _jobs_of(self, path: Path, caption: str, identity: str, contents: str) -> list[Job]:
        name, vae, jobs = self.inputs.name(path), self.writer.vae, []
        if (owner := self.owners[self.writer.stem(name)]) != path:
            raise ValueError(f"{path} would get the same name as {owner} in this format; rename one of them")
        clips = excerpts(open_source(path), self.settings)
        for index, excerpt in enumerate(clips):
            frames, start = excerpt.expected_frames, float(excerpt.timeline.seconds(excerpt.first))
            notes = {"source": name, "start": str(start), STAMP_KEY: str(Stamp(identity, contents, len(clips)))}
            shape, dtype = latent_shape(vae, frames, excerpt.clip), self.settings.dtype
            header = LatentHeader(
                excerpt.clip, frames, vae.family, self.model, shape, dtype, caption=caption, notes=notes
            )
            target = self.folder / self.writer.name(name, index, header, is_still=len(excerpt.timeline) == 1)
            if target in self.existing.others:
                raise ValueError(f"{path} would replace {target}, which cache did not write; move that away")
            jobs.append(Job(excerpt, header, target, Fraction(1, len(clips))))
        return jobs

    def _write(self, target: Path, header: LatentHeader, mean: Any, logvar: Any) -> None:
        """A whole video may have decoded to fewer frames than it promised, and then has fewer latents."""
        shape = latent_shape(self.writer.vae, header.frames, header.clip)
        mean, logvar = (values[: math.prod(shape[:-3])].reshape(shape) for values in (mean, logvar))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.writer.write(target, dataclasses.replace(header, shape=shape), mean, logvar)

    def _count(self, share: Fraction, *, written: Collection[Path] = (), current: Collection[Path] = ()) -> None:
        with self.lock:
            self.outdated.difference_update(written, current)
            self.tally.done += share
            self.tally.written += len(written)
            self.tally.current += len(current)
            self.watch(self.tally, None)

    def _skip(self, path: Path, error: Exception, share: Fraction) -> None:
        if isinstance(error, OSError) and error.errno in _SPOILS_EVERY_FILE:
            raise error
        reason = f"{error.filename or path}: {error.strerror}" if isinstance(error, OSError) else str(error)
        skipped, name = self.tally.short if isinstance(error, TooShort) else self.tally.failed, self.inputs.name(path)
        with self.lock:
            is_new = name not in skipped
            skipped.setdefault(name, reason)
            self.tally.done += share
            self.watch(self.tally, reason if is_new else None)
