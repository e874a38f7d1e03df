"""Reads batches of clips in threads. A step's batch follows from the seed, so a resumed run sees the same ones."""

import dataclasses
import functools
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import UInt8

from jaxvae import video
from jaxvae.training._recipe import Recipe
from jaxvae.video import Excerpt, caching

Clips = UInt8[np.ndarray, "clips time height width colours"]

_THREADS = min(os.cpu_count() or 1, 32)
_READ_AHEAD_BYTES, _BATCHES_ON_DEVICES = 1 << 30, 2
_OPEN_SOURCES, _MOST_ATTEMPTS = 256, 20


def usable_files(inputs: caching.SourceFolder, recipe: Recipe, frames: int) -> tuple[list[str], bool]:
    """Returns the names of the files that give a clip, and whether any is a video. The others cause a warning each."""
    settings = caching.CacheSettings((recipe.size,), frames=frames, fps=_rate(recipe))

    def inspect(path: Path) -> int | str:
        try:
            return len(caching.excerpts(video.open_source(path), settings)[0].timeline)
        except (ValueError, OSError) as error:
            return caching.reason_for_skipping(path, error)

    paths, lengths = sorted(inputs.media), {}
    with video.thread_pool(_THREADS) as pool:
        for path, outcome in zip(paths, video.bounded_map(pool, inspect, paths, 2 * _THREADS), strict=True):
            if isinstance(outcome, str):
                warnings.warn(f"skipped: {outcome}", stacklevel=1)
            else:
                lengths[inputs.name(path)] = outcome
    if not lengths:
        raise ValueError(f"none of the {len(paths)} files in {inputs.folder} can be read and has {frames} frames")
    return list(lengths), max(lengths.values()) > 1


class Dataset:
    """The files of a run, divided into those to train on and those that are held out. A picture is a still clip."""

    def __init__(self, folder: Path, names: list[str], recipe: Recipe, *, alpha: bool) -> None:
        assert recipe.frames and recipe.batch and recipe.steps_per_read and recipe.held_out is not None
        if len(names) <= recipe.held_out:
            raise ValueError(f"{folder} has {len(names)} usable files, too few to hold out {recipe.held_out}")
        self._recipe, self._alpha, self._frames, self._per_read = recipe, alpha, recipe.frames, recipe.steps_per_read
        self._shape = (recipe.accumulate, recipe.batch, recipe.frames, *recipe.size, 4 if alpha else 3)
        paths = [folder / names[index] for index in np.random.default_rng(recipe.seed).permutation(len(names))]
        self._held_out, self._training = paths[: recipe.held_out], paths[recipe.held_out :]
        self._open = functools.lru_cache(_OPEN_SOURCES)(video.open_source)
        self._damaged: set[Path] = set()

    def held_out(self) -> dict[Path, np.ndarray]:
        """Returns the middle clip of each held-out file."""
        clips = {}
        for path in self._held_out:
            try:
                clips[path] = self._read(path, 0.5, 1, None)[0]
            except (ValueError, OSError) as error:
                warnings.warn(f"not scored: {caching.reason_for_skipping(path, error)}", stacklevel=1)
        return clips

    @contextmanager
    def batches(self, done: int, mesh: Mesh) -> Iterator[Iterator[jax.Array]]:
        """Yields the batches of the steps after `done`, on the mesh. A process reads only its own devices' clips."""
        accumulate, batch = self._shape[:2]
        is_split = "batch" in mesh.shape and batch % mesh.shape["batch"] == 0
        sharding = NamedSharding(mesh, jax.P(None, "batch") if is_split else jax.P())
        indices = sharding.addressable_devices_indices_map(self._shape).values()
        rows = sorted({row for index in indices if index for row in range(batch)[index[1]]})
        slots = [part * batch + row for part in range(accumulate) for row in rows]
        # Each read serves one place in the batches of several steps, and is known by the first of them.
        firsts = range(done - done % self._per_read + 1, self._recipe.steps + 1, self._per_read)
        affordable = _READ_AHEAD_BYTES // (self._per_read * math.prod(self._shape[2:]))
        depth = max(min(max(2 * len(slots), 2 * _THREADS), affordable), 1)

        def sent(reads: Iterator[Clips]) -> Iterator[jax.Array]:
            for first in firsts:
                group = list(itertools.islice(reads, len(slots)))
                for step in range(max(first, done + 1), min(first + self._per_read, self._recipe.steps + 1)):
                    local = np.stack([clips[step - first] for clips in group]).reshape(accumulate, -1, *self._shape[2:])
                    yield jax.make_array_from_process_local_data(sharding, local, self._shape)

        with video.thread_pool(_THREADS) as pool:
            tasks = ((first, slot) for first in firsts for slot in slots)
            reads = video.bounded_map(pool, lambda task: self._draw(*task), tasks, depth)
            with video.prefetch(sent(reads), _BATCHES_ON_DEVICES) as batches:
                yield batches

    def _draw(self, step: int, slot: int) -> Clips:
        """Reads from a random place in a random file. If that proves damaged, the seed decides what takes its place."""
        seed, count = self._recipe.seed, math.prod(self._shape[:2])
        shared, own = np.random.default_rng([seed, step]), np.random.default_rng([seed, step, slot + 1])
        index, where = shared.integers(len(self._training), size=count)[slot], shared.random(count)[slot]
        for _ in range(_MOST_ATTEMPTS):
            path = self._training[index]
            try:
                return self._read(path, where, self._per_read, own if self._recipe.crop == "random" else None)
            except (ValueError, OSError) as error:
                reason = caching.reason_for_skipping(path, error)
            index, where = own.integers(len(self._training)), own.random()
            if path not in self._damaged:
                self._damaged.add(path)
                warnings.warn(f"other clips take the place of those that cannot be read: {reason}", stacklevel=1)
        raise ValueError(f"{_MOST_ATTEMPTS} clips in a row could not be read; the last because {reason}")

    def _read(self, path: Path, where: float, count: int, random: np.random.Generator | None) -> Clips:
        """Reads `count` consecutive clips from a share of the way through a file. A short file gives its own again."""
        source, (height, width) = self._open(path), self._recipe.size
        size = self._recipe.size if random is None else _random_size(source.clip, self._recipe.size, random)
        whole = Excerpt(source, size=size, fps=_rate(self._recipe))
        distinct = min(max(whole.expected_frames // self._frames, 1), count)
        spare = max(whole.expected_frames - distinct * self._frames - 1, 0)
        first = whole.timeline.index_at(Fraction(where * float(spare / whole.clip.rate)))
        excerpt = dataclasses.replace(whole, first=min(first, len(whole.timeline) - 1), frames=distinct * self._frames)
        room = np.array([size[0] - height, size[1] - width])
        corners = np.zeros((count, 2), int) if random is None else random.integers(room + 1, size=(count, 2))
        clips = np.empty((count, *self._shape[2:]), np.uint8)
        frames = excerpt.read(alpha=self._alpha, threads=1)
        frame = next(frames)
        for clip, time in itertools.product(range(distinct), range(self._frames)):
            for place in range(clip, count, distinct):
                top, left = corners[place]
                clips[place, time] = frame[top : top + height, left : left + width]
            frame = next(frames, frame)  # A picture is repeated, and so is the end of a video whose rate varies.
        return clips


def _random_size(clip: video.Clip, crop: tuple[int, int], random: np.random.Generator) -> tuple[int, int]:
    """Returns a size of the picture's shape, between the least that covers `crop` and the picture's own."""
    height, width = clip.height, float(clip.width * clip.pixel_aspect)
    least = max(crop[0] / height, crop[1] / width)
    scale = max(least, least ** random.random())
    return max(round(height * scale), crop[0]), max(round(width * scale), crop[1])


def _rate(recipe: Recipe) -> Fraction | None:
    return None if recipe.fps is None else video.as_rate(recipe.fps, "fps")
