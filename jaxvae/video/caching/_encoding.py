"""Batches of clips of one size: read in threads, sent as uint8, and encoded over a mesh."""

import dataclasses
import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxvae.models import VAE, Posterior
from jaxvae.models.pixels import from_uint8
from jaxvae.parallel.mesh import BATCH, Placement
from jaxvae.video._header import LatentHeader
from jaxvae.video.caching._jobs import Job, padded_size

_READ_AHEAD_BYTES = 2 << 30


@dataclasses.dataclass
class Batch:
    """Jobs of one size. Each of `reads` gives the job's header, or raises what is wrong with its source."""

    jobs: list[Job]
    reads: list[Future[LatentHeader]]
    pixels: Any


class Encoder:
    """A model on its devices. Every batch of a size has the same shape, so that a size compiles once."""

    def __init__(self, vae: VAE, mesh: Mesh | None, per_device: int, options: Mapping[str, Any]) -> None:
        self._place = Placement.find(mesh, None, vae)
        self.vae, self._options = self._place.replicate(vae), {"mesh": mesh, **options}
        self._batch_size = per_device * self._place.layout.counts[BATCH]

    def batches(self, jobs: Iterable[Job], pool: ThreadPoolExecutor, readers: int, *, whole: bool) -> Iterator[Batch]:
        """Batches on the devices. As many are being read as keep `readers` threads busy, within a bound on memory."""
        begun = deque[Batch]()
        for size, group in self._groups(jobs):
            pixels = np.zeros((self._batch_size, *size, self.vae.pixel_channels), np.uint8)
            reads = [pool.submit(job.read_into, pixels[index], is_whole=whole) for index, job in enumerate(group)]
            begun.append(Batch(group, reads, pixels))
            while len(begun) > 1 and (
                sum(len(batch.jobs) for batch in begun) > readers
                or sum(batch.pixels.nbytes for batch in begun) > _READ_AHEAD_BYTES
            ):
                yield self._sent(begun.popleft())
        while begun:
            yield self._sent(begun.popleft())

    def encode(self, pixels: list[jax.Array]) -> list[Posterior]:
        """Starts the work for a batch's pixels, and returns without waiting for it."""
        return [self.vae.encode(_as_floats(piece, self.vae.dtype), **self._options) for piece in pixels]

    def fetch(self, posteriors: list[Posterior]) -> Posterior:
        """On the host, as `(batch, time, height, width, channels)`."""

        def joined(*pieces: jax.Array) -> np.ndarray:
            return np.concatenate([np.asarray(piece).reshape(len(piece), -1, *piece.shape[-3:]) for piece in pieces], 1)

        return jax.tree.map(joined, *posteriors)

    def _groups(self, jobs: Iterable[Job]) -> Iterator[tuple[tuple[int, int, int], list[Job]]]:
        waiting = defaultdict(list)
        for job in jobs:
            size = padded_size(self.vae, job.header.frames, job.header.clip)
            waiting[size].append(job)
            if len(waiting[size]) == self._batch_size:
                yield size, waiting.pop(size)
        yield from waiting.items()

    def _sent(self, batch: Batch) -> Batch:
        """A model for pictures gets a piece for each frame, and any other the whole."""
        if all([read.exception() for read in batch.reads]):
            return dataclasses.replace(batch, pixels=[])
        pieces = [batch.pixels]
        if self.vae.is_framewise:
            frames = np.moveaxis(batch.pixels, 1, 0)
            pieces = list(frames[:, :, None] if self.vae.is_video else frames)
        # Nothing refills these arrays, so they need not be copied first, as a model copies what it is given.
        mesh, spec = self._place.mesh, self._place.layout.spec(pieces[0].shape, even_only=True)
        sent = jax.device_put(pieces, None if mesh is None else NamedSharding(mesh, spec))
        return dataclasses.replace(batch, pixels=jax.block_until_ready(sent))


@functools.partial(jax.jit, static_argnums=1)
def _as_floats(levels: jax.Array, dtype: np.dtype) -> jax.Array:
    return from_uint8(levels).astype(dtype)
