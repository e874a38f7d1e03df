"""Keeps a run's folder: its recipe, checkpoints, scores and samples. Only the first process writes."""

import dataclasses
import hashlib
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from PIL import Image

from jaxvae.files import atomic_write, remove_abandoned_drafts
from jaxvae.models import VAE
from jaxvae.training._recipe import Recipe
from jaxvae.training._step import State

_FIELDS = [field.name for field in dataclasses.fields(Recipe)]
# What a run did whose recipe does not name these settings, where that is not their default.
_UNNAMED = {"crop": "middle", "ema": 0.0, "steps_per_read": 1, "adversarial_start": 0}
# Orbax takes a path for a glob pattern, and TensorStore takes a backslash for a slash and needs UTF-8.
_MISREAD_IN_A_PATH = re.compile(r"\[[^/]+?\]|\*\*|\\|[\ud800-\udfff]")


class RunFolder:
    """The folder of a run, which need not exist yet.

    Attributes:
        done: The step of its last checkpoint, or 0.
        record: Its recipe, with the model, the loss and the files. It is empty unless there is a checkpoint to go with.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._checkpoints = path, (path / "checkpoints").resolve()
        if misread := _MISREAD_IN_A_PATH.search(self._checkpoints.as_posix()):
            raise ValueError(
                f"{self._checkpoints} has {misread[0]!r} in its path, so Orbax could not read its checkpoints back; "
                "choose a folder whose whole path is UTF-8, with no square brackets, ** or backslashes"
            )
        record = self._read("recipe.json")
        is_run = {"seed", "steps", "videos"} <= record.keys()
        if not is_run and path.exists() and (path.is_file() or any(path.glob("[!.]*"))):
            raise ValueError(f"{path} exists, and is neither an empty folder nor a run's; choose another name")
        self.done = max(self._saved_steps(), default=0)
        if not self.done and (path / "model").exists():
            raise ValueError(f"{path} holds a model but no checkpoint to go on from; choose another folder")
        self.record = {**_UNNAMED, "warmup": record["steps"] // 20, **record} if self.done else {}

    def recipe(self, given: Mapping[str, Any]) -> Recipe:
        """Returns the recipe of the run so far, with any new number of steps. It refuses any other change."""
        earlier = Recipe(**{name: self.record[name] for name in _FIELDS if name in self.record})
        recipe = dataclasses.replace(earlier, **given)
        changed = [name for name in _FIELDS if name != "steps" and getattr(recipe, name) != getattr(earlier, name)]
        if changed:
            settings = ", ".join(f"{name}={getattr(earlier, name)!r}" for name in changed)
            raise ValueError(f"{self.path} holds a run with {settings}; use the same, or another folder")
        if recipe.steps < self.done:
            raise ValueError(f"{self.path} has done {self.done} steps, which is more than steps={recipe.steps}")
        return recipe

    def check_same(self, identity: Mapping[str, object]) -> None:
        """Refuses another model or loss than the run's. A model is known by its name only if it has no digest."""
        model = "weights" if "weights" in self.record else "model"
        if identity[model] not in (None, self.record.get(model)):
            raise ValueError(
                f"{self.path} holds a run that started from other weights, those of {self.record.get('model')}; give "
                "that model, or another folder"
            )
        if identity["loss"] != self.record.get("loss"):
            loss = self.record.get("loss") or "the default"
            raise ValueError(f"{self.path} holds a run with another loss, {loss}; use the same, or another folder")

    @contextmanager
    def opened(self, record: Mapping[str, object]) -> Iterator[None]:
        """Takes the folder for this run alone, until all that it writes is on the disk."""
        if jax.process_count() > 1:  # This also makes the first wait until the others have read the folder.
            seen = json.dumps([self.done, {**record, "model": None}], default=str).encode()
            advice = "The processes must have the same model, settings and files, and share the run's folder."
            multihost_utils.assert_equal(np.frombuffer(hashlib.sha256(seen).digest(), np.uint8), advice)
        with ExitStack() as stack:
            if jax.process_index() == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                except filelock.Timeout:
                    raise ValueError(f"another run is using {self.path}; stop it, or choose another folder") from None
                if max(self._saved_steps(), default=0) != self.done:
                    raise ValueError(f"another run wrote to {self.path} while this one was starting; start it again")
                remove_abandoned_drafts(self.path)
            self.write("recipe.json", record)
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            self._manager = stack.enter_context(ocp.CheckpointManager(self._checkpoints, options=options))
            yield
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("jaxvae finetune")

    def restore(self, like: State) -> State:
        try:
            parts = iter(self._manager.restore(self.done, args=ocp.args.StandardRestore(_used_parts(like))))
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises errors of many classes, and this one too.
            earlier = max((step for step in self._saved_steps() if step < self.done), default=0)
            way_out = f"move it away to go on from step {earlier}" if earlier else "start again in another folder"
            raise ValueError(
                f"{self.path / 'checkpoints' / str(self.done)} is damaged or cannot be read "
                f"({textwrap.shorten(str(error), 120)}); copy it again, or {way_out}"
            ) from error
        return State(*(None if part is None else next(parts) for part in like))  # type: ignore[arg-type]

    def save(self, step: int, state: State) -> None:
        """Returns once the arrays are on the host. They are written while training goes on."""
        self._manager.save(step, args=ocp.args.StandardSave(_used_parts(state)))
        self.done = step

    def history(self) -> list[dict[str, Any]]:
        """Returns the held-out scores up to the last checkpoint, each with its step."""
        rows = self._read("scores.json").get("history", []) if self.done else []
        return [row for row in rows if row["step"] <= self.done]

    def write(self, name: str, facts: Mapping[str, object]) -> None:
        if jax.process_index() == 0:
            with atomic_write(self.path / name) as draft:
                draft.write_text(json.dumps(facts, indent=2))

    def write_sample(self, step: int, picture: np.ndarray) -> None:
        (self.path / "samples").mkdir(exist_ok=True)
        with atomic_write(self.path / "samples" / f"{step:06}.png") as draft:
            Image.fromarray(picture).save(draft, compress_level=1)

    def _saved_steps(self) -> list[int]:
        return ocp.utils.checkpoint_steps(self._checkpoints) if self._checkpoints.exists() else []

    def _read(self, name: str) -> dict[str, Any]:
        if not (file := self.path / name).is_file():
            return {}
        try:
            return dict(json.loads(file.read_text()))
        except (ValueError, TypeError):
            raise ValueError(f"{file} is damaged, or is not a run's; restore it, or choose another folder") from None


def weights_digest(vae: VAE) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(vae):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:32]


def _used_parts(state: State) -> tuple[Any, ...]:
    return tuple(part for part in state if part is not None)
