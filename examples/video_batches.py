"""Batches of clips from a folder of videos. A step's batch follows from the seed, so a resumed run sees the same."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvae.video import VideoReader

_STEPS_AHEAD = 4


class Video(NamedTuple):
    path: Path
    last_start: float
    """The latest time, in seconds, at which a whole clip can start."""


@dataclass(frozen=True)
class Clips:
    """How clips are cut: `size` is `(height, width)`, and without `fps` each video keeps its rate."""

    frames: int
    size: tuple[int, int]
    fps: float | None
    alpha: bool

    def find(self, folder: Path) -> list[Video]:
        """The videos at any depth that are long enough. The others are named on stderr."""
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix.lower() != ".txt"]
        paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
        with ThreadPoolExecutor() as pool:
            return [video for video in pool.map(self._measure, paths) if video is not None]

    def read(self, video: Video, where: float) -> np.ndarray:
        """A uint8 clip, `(frames, height, width, channels)`, from a share of the way through a video."""
        frames = list(self._open(video.path, start=where * video.last_start, frames=self.frames))
        return np.stack(frames + frames[-1:] * (self.frames - len(frames)))  # A rate may vary near the end.

    def batches(self, videos: list[Video], size: int, seed: int, steps: Iterable[int]) -> Iterator[np.ndarray]:
        """The batch of each step, read in threads ahead of its turn."""
        begun = deque[list[Future]]()
        with ThreadPoolExecutor() as pool:
            for step in steps:
                random = np.random.default_rng([seed, step])
                draws = zip(random.integers(len(videos), size=size), random.random(size), strict=True)
                begun.append([pool.submit(self.read, videos[index], where) for index, where in draws])
                if len(begun) > _STEPS_AHEAD:
                    yield np.stack([clip.result() for clip in begun.popleft()])
            for batch in begun:
                yield np.stack([clip.result() for clip in batch])

    def _measure(self, path: Path) -> Video | None:
        try:
            reader = self._open(path)
            if reader.expected_frames < self.frames:
                raise ValueError(f"{path} has {reader.expected_frames} frames, of {self.frames} needed")
        except (ValueError, OSError) as error:
            print(f"Skipped: {error}", file=sys.stderr)
            return None
        spare = max(reader.expected_frames - self.frames - 1, 0)
        return Video(path, float(spare / reader.clip.rate))

    def _open(self, path: Path, **part: Any) -> VideoReader:
        return VideoReader(path, size=self.size, fps=self.fps, alpha=self.alpha, **part)
