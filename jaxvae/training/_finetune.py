"""Sets a run up, and holds its loop."""

import dataclasses
import math
import os
import time
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh

from jaxvae import checkpoints, metrics
from jaxvae.families import family_of
from jaxvae.models import VAE
from jaxvae.runtime.options import is_count
from jaxvae.training._data import Dataset, usable_files
from jaxvae.training._folder import RunFolder, weights_digest
from jaxvae.training._losses import Loss, ReconstructionLoss
from jaxvae.training._monitor import Monitor
from jaxvae.training._recipe import Recipe, check_effect, clip_length, with_defaults
from jaxvae.training._step import Logs, State, Trainer
from jaxvae.video import caching, check_round_trips, in_background

_STEPS_IN_FLIGHT = 3  # The host reads a step's loss only this many steps later, so the devices always have work.
_STATES_TO_FREE = 64  # They hold no memory on the devices, since a step takes over their arrays.
_MOST_STEPS_BETWEEN_SAVES = 1000


@dataclasses.dataclass(frozen=True)
class Progress:
    """What `finetune` tells `watch`: once at the start, after each step, and again after each checkpoint.

    Attributes:
        step: The steps that are done.
        steps: The steps in all.
        logs: After a step, its `loss`, the terms of that, and the rest of what TensorBoard gets. Otherwise empty.
        scores: The held-out files' `psnr`, `ssim`, `lpips` and `flicker`, if they have just been scored.
    """

    step: int
    steps: int
    logs: dict[str, float] = dataclasses.field(default_factory=dict)
    scores: metrics.Scores | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """What `finetune` returns.

    Attributes:
        model: The tuned model, on the run's mesh.
        recipe: The settings, with their defaults filled in.
        history: The held-out scores at step 0 and at each checkpoint, each with its `step`.
        waited: The seconds that the loop waited for files to be read, after its first batch.
    """

    model: VAE
    recipe: Recipe
    history: list[dict[str, Any]]
    waited: float


def finetune(
    vae: VAE,
    data: str | os.PathLike[str],
    run: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    mesh: Mesh | None = None,
    remat: bool = False,
    save_every: int | None = None,
    vgg: str | os.PathLike[str] = metrics.VGG,
    name: str | None = None,
    watch: Callable[[Progress], None] = lambda _: None,
    **settings: Any,
) -> Result:
    """Trains a copy of a model, from the run's last checkpoint if it has one. It needs the `finetune` extra.

    In a `jax.distributed` job, every process must call it with the same arguments.

    Args:
        vae: The model to start from, also when resuming. Its weights must be float32, and its arithmetic float32 or
            bfloat16. It is left unchanged.
        data: A video, a picture, or a folder with them at any depth.
        run: A new folder, or that of the run to resume. A model of one of the families is saved in its `model`.
        loss: Takes a `Reconstruction`, and returns a scalar or a dict of them to add up. It replaces the pixel, LPIPS
            and KL terms. If it has weights, make it an `nnx.Module` or another pytree; they are not trained.
        mesh: Its axes named batch, time, height and width split that dimension. The default is one device, or all of a
            distributed job's along the batch.
        remat: Whether to recompute activations in the backward pass, which bounds its memory.
        save_every: The steps between checkpoints and scores. The default is a tenth of all, from 10 to 1,000.
        vgg: VGG-16's weights, as for `LPIPS`.
        name: What the run's record calls the model.
        watch: Is called with each `Progress`.
        **settings: The fields of `Recipe`. When resuming, those that are left out are the run's own.

    Raises:
        FloatingPointError: A loss, a gradient or a held-out result was not finite. Nothing later was saved.
    """
    _check_model(vae)
    if save_every is not None and not is_count(save_every):
        raise ValueError(f"save_every={save_every!r} must be a whole number, at least 1")
    data, run = (Path(os.path.expanduser(path)) for path in (data, run))  # As `save` does, which writes into `run`.
    recipe, folder, mesh = Recipe(**settings), RunFolder(run), _training_mesh(mesh)
    inputs = caching.SourceFolder(data)
    if run.resolve().is_relative_to(data.resolve()):
        raise ValueError(f"{run} lies in {data}, where its samples would be taken for data; choose a folder outside it")
    loss_name = None if loss is None else getattr(loss, "__name__", type(loss).__name__)
    identity = {"model": name, "weights": weights_digest(vae), "loss": loss_name}
    if folder.done:
        folder.check_same(identity)
        recipe, names = folder.recipe(settings), _same_files(inputs, folder)
    else:
        frames = clip_length(recipe, vae, has_videos=not inputs.holds_only_pictures)
        names, has_videos = usable_files(inputs, recipe, frames)
        if recipe.fps and not has_videos:
            raise ValueError(f"fps is for videos, and has no effect on {data}, which gives only pictures; drop it")
        recipe = with_defaults(recipe, vae, frames, len(names), has_videos=has_videos)
    check_effect(recipe, settings, has_own_loss=loss is not None)

    dataset = Dataset(inputs.folder, names, recipe, alpha=vae.pixel_channels == 4)
    monitor = Monitor(folder, dataset.held_out(), metrics.LPIPS(vgg) if recipe.lpips_weight else None)
    trainer = Trainer(vae, loss or _default_loss(vae, recipe, vgg, remat), recipe, mesh, remat=remat)
    save_every = save_every or min(max(recipe.steps // 10, 10), _MOST_STEPS_BETWEEN_SAVES)
    loop = _Loop(trainer, folder, monitor, recipe.steps, save_every, watch)
    with folder.opened(identity | dataclasses.asdict(recipe) | {"videos": names}), monitor.logging():
        model = trainer.model(loop.run(dataset, mesh))
        if jax.process_index() == 0 and family_of(model) is not None:
            checkpoints.save(model, folder.path / "model", overwrite=True)
    return Result(model, recipe, monitor.history, loop.waited)


@dataclasses.dataclass
class _Loop:
    trainer: Trainer
    folder: RunFolder
    monitor: Monitor
    steps: int
    save_every: int
    watch: Callable[[Progress], None]
    waited: float = 0.0

    def run(self, dataset: Dataset, mesh: Mesh) -> State:
        done, started = self.folder.done, deque[tuple[int, Logs]]()
        # Freeing an array gives up Python's lock, and winning that back from the readers for each weight would take
        # this thread longer than a small model's step takes a GPU.
        with dataset.batches(done, mesh) as batches, in_background(list.clear, _STATES_TO_FREE) as free:
            state = self.trainer.first_state()
            scores = None if self.monitor.history else self._score(0, state)
            state = self.folder.restore(state) if done else state
            if done and self.monitor.history and self.monitor.history[-1]["step"] != done:
                scores = self._score(done, state)
            self.watch(Progress(done, self.steps, scores=scores))
            for step in range(done + 1, self.steps + 1):
                began, clips = time.perf_counter(), next(batches)
                self.waited += time.perf_counter() - began if step > done + 1 else 0
                spent, (state, logs) = [state], self.trainer.step(state, clips, step)
                free(spent)
                started.append((step, logs))
                is_due = step % self.save_every == 0 or step == self.steps
                while len(started) > (0 if is_due else _STEPS_IN_FLIGHT):
                    self._log(*started.popleft())
                if is_due:
                    scores = self._score(step, state)
                    self.folder.save(step, state)
                    self.watch(Progress(step, self.steps, scores=scores))
        return state

    def _log(self, step: int, logs: Logs) -> None:
        values = {name: float(value) for name, value in jax.device_get(logs).items()}
        if bad := [name for name, value in values.items() if not math.isfinite(value)]:
            raise self._diverged(step, "loss" if "loss" in bad else bad[0].replace("_", " "), updates=step - 1)
        self.monitor.log(step, "train", values)
        self.watch(Progress(step, self.steps, values))

    def _score(self, step: int, state: State) -> metrics.Scores | None:
        copies = [np.asarray(self.trainer.round_trip(state, clip)) for clip in self.monitor.clips.values()]
        if not all(np.isfinite(copy).all() for copy in copies):
            raise self._diverged(step, "result for a held-out file", updates=step)
        return self.monitor.score(step, copies)

    def _diverged(self, step: int, what: str, *, updates: int) -> FloatingPointError:
        kept = "There is no checkpoint yet; try a lower learning rate"
        if not updates:
            kept = "No weight has changed yet, so check the model's weights and the loss, or try float32"
        elif done := self.folder.done:
            kept = (
                f"The checkpoint of step {done} is intact, and asking for steps={done} saves it as "
                f"{self.folder.path / 'model'}; start a new run from that, with a lower learning rate"
            )
        return FloatingPointError(f"the {what} was not finite at step {step}. {kept}")


def _check_model(vae: VAE) -> None:
    check_round_trips(vae)
    if vae.dtype == "float16":
        raise ValueError("gradients would underflow in float16; load the model in bfloat16 or float32")
    if narrow := {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(vae, nnx.Param))} - {"float32"}:
        raise ValueError(
            f"weights in {min(narrow)} would lose small updates; load the model with param_dtype='float32'"
        )


def _training_mesh(mesh: Mesh | None) -> Mesh:
    if mesh is None:
        mesh = Mesh(jax.devices() if jax.process_count() > 1 else jax.devices()[:1], ("batch",))
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise ValueError(f"the mesh {dict(mesh.shape)} leaves a process out; use all {jax.device_count()} devices")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _same_files(inputs: caching.SourceFolder, folder: RunFolder) -> list[str]:
    """Returns the files that the run began with, which decide its batches."""
    names = folder.record["videos"]
    if gone := [name for name in names if not (inputs.folder / name).is_file()]:
        raise ValueError(f"{inputs.folder} lacks {len(gone)} of the files of {folder.path}, such as {gone[0]}")
    if others := sorted({*map(inputs.name, inputs.media)} - {*names}):
        warnings.warn(f"the run keeps its files, and leaves out {len(others)} such as {others[0]}", stacklevel=3)
    return list(names)


def _default_loss(vae: VAE, recipe: Recipe, vgg: str | os.PathLike[str], remat: bool) -> ReconstructionLoss:
    lpips = metrics.LPIPS(vgg, dtype=vae.dtype, precision=vae.precision) if recipe.lpips_weight else None
    kl_weight = recipe.kl_weight if recipe.train == "both" else 0
    return ReconstructionLoss(
        recipe.pixel_loss, lpips, lpips_weight=recipe.lpips_weight, kl_weight=kl_weight, remat=remat
    )
