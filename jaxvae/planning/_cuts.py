"""How a clip is cut into the calls of a stream. The command line runs these calls, and `plan` costs them."""

import math
from typing import NamedTuple

from jaxvae.models import VAE
from jaxvae.parallel.mesh import Placement


class Cuts(NamedTuple):
    """A first call of `first` input frames, then calls of `size`.

    A causal model's last call is filled up with repeats of the last frame, which change nothing before them, so that
    the whole stream takes two compiled programs. A model that looks ahead `flushes` instead, in a third.
    """

    first: int
    size: int
    flushes: bool

    @classmethod
    def of(cls, vae: VAE, direction: str, shape: tuple[int, ...], place: Placement, chunk: int | None) -> "Cuts":
        """`shape` is the whole clip's, in pixels to encode and in latents to decode."""
        size = vae._chunk(direction, shape, place, chunk) * (vae.time_ratio if direction == "encode" else 1)
        return cls(vae._head(direction, shape[1]), size, vae._looks_ahead(direction))

    def calls(self, frames: int) -> list[tuple[int, bool, int]]:
        """For a clip of `frames`, each distinct call in order, as (frames, `last`, how many times)."""
        later = math.ceil((frames - self.first) / self.size)
        if later <= 0:
            return [(frames, True, 1)]
        calls = [(self.first, False, 1), (self.size, False, later - self.flushes)]
        if self.flushes:
            calls.append((frames - self.first - (later - 1) * self.size, True, 1))
        return [call for call in calls if call[-1]]

    def total(self, frames: int) -> int:
        """How many frames the calls hold, repeats included: the `max_frames` of a model whose state grows."""
        return sum(length * times for length, _, times in self.calls(frames))
