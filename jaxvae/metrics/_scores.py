"""Scores a clip's reconstruction frame by frame, by the conventions that the commands share."""

import functools
import statistics
from collections import deque
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxvae.metrics._lpips import LPIPS, frame_lpips
from jaxvae.metrics._pixels import frame_psnr, frame_ssim
from jaxvae.runtime.pixels import from_uint8

Scores = dict[str, float | None]
"""PSNR, SSIM, LPIPS and flicker, under those names in lower case. One that was not measured is None."""

_NAMES = ("psnr", "ssim", "lpips", "flicker")
_MOST_PSNR = 100.0  # Otherwise one perfect frame, such as a black one, would make every mean infinite.
_FRAMES_IN_FLIGHT = 4


class ClipScorer:
    """Takes a clip's frames in order, and keeps only their scores. Without `lpips`, it leaves that score out."""

    def __init__(self, lpips: LPIPS | None) -> None:
        self._lpips = lpips
        self._error: Array | None = None
        self._started = deque[Array]()
        self._rows: list[list[float]] = []

    def add(
        self, original: UInt8[np.ndarray, "height width channels"], copy: Float[np.ndarray, "height width channels"]
    ) -> None:
        """Starts to score a frame, and returns without waiting for it."""
        before = np.zeros((*original.shape[:2], 3), np.float32) if self._error is None else self._error
        row, self._error = _program(original.shape)(self._lpips, original, copy, before)
        self._started.append(row)
        self._fetch(_FRAMES_IN_FLIGHT)

    def scores(self) -> Scores:
        """Returns the means over the frames. Flicker needs two of them."""
        self._fetch(0)
        psnr, ssim, lpips, flicker = zip(*self._rows, strict=True)
        columns = (psnr, ssim, () if self._lpips is None else lpips, flicker[1:])
        return {name: _mean(values) for name, values in zip(_NAMES, columns, strict=True)}

    def worst_frame(self) -> int:
        """Returns the index of the frame with the lowest PSNR."""
        self._fetch(0)
        return int(np.argmin([row[0] for row in self._rows]))

    def _fetch(self, left: int) -> None:
        while len(self._started) > left:
            self._rows.append(self._started.popleft().tolist())


def mean_scores(files: list[Scores]) -> Scores:
    """Returns each score's mean over the files that have it."""
    return {name: _mean(file[name] for file in files) for name in _NAMES}


def flattened(pixels: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array | np.ndarray, "*positions 3"]:
    """Clamps pixels and puts any transparency on white, so that RGB and RGBA models are judged on one picture."""
    x = pixels.clip(-1, 1)
    return x if x.shape[-1] == 3 else 1 + (x[..., :3] - 1) * (x[..., 3:] + 1) / 2


def _mean(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return statistics.fmean(measured) if measured else None


@functools.lru_cache(32)
def _program(shape: tuple[int, ...]) -> Callable[..., tuple[Array, Array]]:
    """Returns a function for one picture size, so that a folder of many sizes does not keep a program for each."""

    def score(lpips: LPIPS | None, original: Array, copy: Array, error_before: Array) -> tuple[Array, Array]:
        a, b = (jnp.asarray(flattened(x))[None] for x in (from_uint8(original), copy.astype(jnp.float32)))
        psnr, ssim = jnp.minimum(frame_psnr(None, a, b)[0], _MOST_PSNR), frame_ssim(None, a, b)[0]
        distance, error = 0.0 if lpips is None else frame_lpips(lpips, a, b)[0], (b - a)[0]
        return jnp.stack([psnr, ssim, distance, 127.5 * jnp.abs(error - error_before).mean()]), error

    return jax.jit(score)
