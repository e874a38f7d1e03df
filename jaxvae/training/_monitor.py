"""Scores the held-out clips, and writes the samples and TensorBoard's logs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvae import metrics, video
from jaxvae.training._folder import RunFolder

_SAMPLES = 4


class Monitor:
    """Watches a run. Every process scores the clips, and the first one writes.

    Attributes:
        history: The scores so far, each with its step.
    """

    def __init__(self, folder: RunFolder, clips: Mapping[Path, np.ndarray], lpips: metrics.LPIPS | None) -> None:
        self.history, self.clips = folder.history(), clips
        self._folder, self._lpips = folder, lpips
        self._writer: Any = None

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Opens TensorBoard's log. Steps that an earlier attempt logged after its last checkpoint are dropped."""
        if jax.process_index() != 0:
            yield
            return
        from tensorboardX import SummaryWriter  # It is in an extra, without which this package must still import.

        done, logs = self._folder.done, (self._folder.path / "logs").resolve()
        settings = {"purge_step": done + 1 if done else 0, "filename_suffix": f".{done:09}"}
        with SummaryWriter(str(logs), flush_secs=10, max_queue=1000, **settings) as self._writer:
            yield

    def log(self, step: int, group: str, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if self._writer is not None and value is not None:
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def score(self, step: int, copies: list[np.ndarray]) -> metrics.Scores | None:
        """Records how well the held-out clips came back, if there are any."""
        if not self.clips:
            return None
        pairs, files = list(zip(self.clips.values(), copies, strict=True)), []
        for pair in pairs:
            scorer = metrics.ClipScorer(self._lpips)
            for frames in zip(*pair, strict=True):
                scorer.add(*frames)
            files.append(scorer.scores())
        scores = metrics.mean_scores(files)
        self.history.append({"step": step, **scores})
        names = [str(path) for path in self.clips]
        summary = {"before": self.history[0], "after": self.history[-1], "history": self.history, "files": names}
        self._folder.write("scores.json", summary)
        self.log(step, "held_out", scores)
        if self._writer is not None:
            picture = np.hstack([_above(clip[len(clip) // 2], copy[len(copy) // 2]) for clip, copy in pairs[:_SAMPLES]])
            self._folder.write_sample(step, picture)
            self._writer.add_image("held_out/samples", picture, step, dataformats="HWC")
        return scores


def _above(original: np.ndarray, copy: np.ndarray) -> np.ndarray:
    both = np.vstack([original / np.float32(127.5) - 1, copy])
    return video.to_uint8(np.asarray(metrics.flattened(both)), "a sample")
