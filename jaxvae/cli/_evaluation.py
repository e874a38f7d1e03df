"""Takes the files of `jaxvae evaluate` through one model after another, and keeps only their scores."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxvae import metrics, video
from jaxvae.cli._job import queue_depth
from jaxvae.cli._options import LoadOptions, RunOptions
from jaxvae.cli._report import describe_mesh, long_progress, say_skipped
from jaxvae.cli._runner import ClipRunner
from jaxvae.cli._setup import DIRECTIONS, LoadedModel, explaining_memory_errors, fit_in_memory, load_model, make_runner
from jaxvae.video import Excerpt, caching

Facts = dict[str, Any]
Pairs = Iterator[tuple[np.ndarray, np.ndarray]]
"""Each uint8 frame of a clip, with its reconstruction in float32."""

_OPENED_AHEAD = 4
_TIMED_FRAMES, _TIMED_RUNS, _TIMED_SECONDS = 33, 5, 1.0


@dataclasses.dataclass
class Evaluation:
    """The files, and how they are read and run.

    Attributes:
        short: The files that have too few frames, and the reason for each.
        failed: The files that could not be read, or that some model could not take, and the reason for each.
    """

    inputs: caching.SourceFolder
    settings: caching.CacheSettings
    loading: LoadOptions
    running: RunOptions
    lpips: metrics.LPIPS | None
    short: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)

    def compare(self, models: list[str]) -> list[Facts]:
        """Returns each model's results, on the files that all of them scored."""
        results = [self._score_files(model) for model in models]
        for result in results:
            files = [file for file in result.pop("files") if not self._is_skipped(file["file"])]
            compression = statistics.fmean(file["compression"] for file in files)
            result |= metrics.mean_scores(files) | {"compression": compression, "files": files}
        return results

    def pictures(self, model: str, frames: list[tuple[str, int]]) -> Pairs:
        """Yields a frame and its reconstruction for each pair of a file's name and a frame's index."""
        loaded = self._load(model)
        for name, index in frames:
            excerpt = self._open(self.inputs.folder / name)
            with self._round_trip(loaded, excerpt) as (_, pairs):
                yield next(itertools.islice(pairs, index, None))

    def _load(self, model: str) -> LoadedModel:
        loaded = load_model(model, self.loading, self.running)
        loaded.read_weights()
        return loaded

    def _score_files(self, model: str) -> Facts:
        loaded, files, reason = self._load(model), [], ""
        paths = [path for path in self.inputs.media if not self._is_skipped(self.inputs.name(path))]
        with video.thread_pool(_OPENED_AHEAD) as pool, long_progress(Path(model).name, len(paths), "file") as show:
            opening = (pool.submit(self._open, path) for path in paths)
            with video.prefetch(opening, _OPENED_AHEAD) as opened:
                for done, (path, task) in enumerate(zip(paths, opened, strict=True)):
                    try:
                        runner, scores = self._score(loaded, task, functools.partial(show, done))
                    except (ValueError, OSError, MemoryError) as error:
                        reason = self._skip(path, error)
                    else:
                        files.append({"file": self.inputs.name(path), **scores})
                        loaded = loaded._replace(vae=runner.vae)  # Its weights are on the mesh now.
                    show(done + 1)
        if not files:
            raise ValueError(f"no file could be scored with {model}; the last was skipped because {reason}")
        timed = max(files, key=lambda file: min(file["frames"], _TIMED_FRAMES))
        speed = self._speed(loaded, self._open(self.inputs.folder / timed["file"]))
        return {"model": model, "family": loaded.vae.family, "dtype": loaded.vae.dtype.name, **speed, "files": files}

    def _open(self, path: Path) -> Excerpt:
        excerpt = caching.excerpts(video.open_source(path), self.settings)[0]
        if min(excerpt.clip.height, excerpt.clip.width) < metrics.SMALLEST_SIDE:
            raise ValueError(
                f"{path} has height {excerpt.clip.height} and width {excerpt.clip.width}, but the scores need "
                f"{metrics.SMALLEST_SIDE} pixels a side; scale it with --size"
            )
        return excerpt

    def _score(self, loaded: LoadedModel, task: Future[Excerpt], show: Callable[..., None]) -> tuple[ClipRunner, Facts]:
        excerpt, scorer, frames = task.result(), metrics.ClipScorer(self.lpips), 0
        with self._round_trip(loaded, excerpt) as (runner, pairs):
            for frames, pair in enumerate(pairs, start=1):
                scorer.add(*pair)
                show(frame=frames)
            scores = scorer.scores()
        if frames < (excerpt.frames or 1):
            raise caching.TooShort(f"{excerpt.source.path} ended after {frames} of a clip's {excerpt.frames} frames")
        size = {"frames": frames, "height": excerpt.clip.height, "width": excerpt.clip.width}
        compression = 3 * math.prod(size.values()) / math.prod(video.latent_shape(runner.vae, frames, excerpt.clip))
        return runner, size | scores | {"compression": compression, "worst_frame": scorer.worst_frame()}

    @contextmanager
    def _round_trip(self, loaded: LoadedModel, excerpt: Excerpt) -> Iterator[tuple[ClipRunner, Pairs]]:
        runner = make_runner(loaded, self.running, excerpt.expected_frames, excerpt.clip)
        if "whole" in map(runner.mode, DIRECTIONS):
            caching.check_fits_in_memory(excerpt)
        with (
            explaining_memory_errors(runner, DIRECTIONS),
            closing(excerpt.read(alpha=runner.has_alpha)) as frames,
            video.prefetch(frames, queue_depth(excerpt.clip)) as read_ahead,
        ):
            runner = fit_in_memory(runner, DIRECTIONS, self.running.memory)
            yield runner, _pairs(runner, read_ahead)

    def _speed(self, loaded: LoadedModel, excerpt: Excerpt) -> Facts:
        """Times the round trip of a clip's start, from the host's memory and back, once it has been compiled."""
        start, seconds = dataclasses.replace(excerpt, frames=min(excerpt.expected_frames, _TIMED_FRAMES)), list[float]()
        with self._round_trip(loaded, start) as (runner, pairs):
            frames = [frame for frame, _ in pairs]
        while len(seconds) < _TIMED_RUNS and sum(seconds) < _TIMED_SECONDS:
            began = time.perf_counter()
            deque(_pairs(runner, frames), maxlen=0)
            seconds.append(time.perf_counter() - began)
        return {
            "mesh": describe_mesh(runner.mesh),
            "frames_per_second": len(frames) / min(seconds),
            "timed_shape": [len(frames), excerpt.clip.height, excerpt.clip.width],
        }

    def _is_skipped(self, name: str) -> bool:
        return name in self.short or name in self.failed

    def _skip(self, path: Path, error: Exception) -> str:
        reason = caching.reason_for_skipping(path, error)
        reason = reason if str(path) in reason else f"{path}: {reason}"  # A model's errors name no file.
        (self.short if isinstance(error, caching.TooShort) else self.failed)[self.inputs.name(path)] = reason
        say_skipped(reason)
        return reason


def _pairs(runner: ClipRunner, frames: Iterable[np.ndarray]) -> Pairs:
    originals = deque[np.ndarray]()

    def remembered() -> Iterator[np.ndarray]:
        for frame in frames:
            originals.append(frame)
            yield frame

    for copy in runner.decode(runner.encode(remembered()), as_uint8=False):
        if originals:  # Frames beyond the source's are padding.
            yield originals.popleft(), copy
