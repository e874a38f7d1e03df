"""A clip's latent file is written a segment at a time, and appears only when it is finished."""

import dataclasses
import functools
import math
from contextlib import ExitStack, suppress

from jaxtyping import Array, Float

from jaxvae.video._latents import Append, latent_shape
from jaxvae.video.caching._jobs import Job
from jaxvae.video.caching._outputs import Outputs
from jaxvae.video.exchange import Writer

LatentFrames = Float[Array, "time height width channels"]


class Draft:
    """The file of one job. Nothing is on disk until the first latents are appended."""

    def __init__(self, writer: Writer, job: Job, outputs: Outputs) -> None:
        self._writer, self._job, self._check = writer, job, functools.partial(outputs.check_replaceable, job.source)
        self._stack, self._written = ExitStack(), 0
        self._append: Append | None = None

    def append(self, frames: int, mean: LatentFrames, logvar: LatentFrames) -> None:
        """Appends latents for a clip of which `frames` have decoded. Any that stand for padding alone are left out."""
        header = dataclasses.replace(self._job.header, frames=frames)
        wanted = math.prod(latent_shape(self._writer.vae, frames, header.clip)[:-3]) - self._written
        if self._append is None:
            self._job.target.parent.mkdir(parents=True, exist_ok=True)
            self._append = self._stack.enter_context(self._writer.appending(self._job.target, self._check))
        self._append(header, mean[:wanted], logvar[:wanted])
        self._written += min(len(mean), wanted)

    def finish(self) -> None:
        self._stack.close()

    def discard(self) -> None:
        with suppress(OSError), self._stack:
            raise InterruptedError  # A writer that is left by an error removes its draft.
