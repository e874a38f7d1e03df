"""Implements `jaxvae finetune`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
from jax.sharding import Mesh
from typer import Argument

from jaxvae.cli._options import (
    Data,
    Distributed,
    Fps,
    Json,
    LoadOptions,
    Model,
    Vgg,
    grouped,
    parse_rate,
    parse_size,
    require_package,
)
from jaxvae.cli._report import describe_mesh, long_progress, note, progress, report, say, timed
from jaxvae.cli._setup import is_out_of_memory, join_job, requested_devices
from jaxvae.cli._table import in_a_line
from jaxvae.models import VAE
from jaxvae.planning import make_mesh

if TYPE_CHECKING:
    from jaxvae.training import Progress

_MOST_WAITING = 0.2  # The share of the time spent waiting for files from which it is worth a note.


def _option(panel: str, description: str, default: str) -> Any:
    return grouped(panel, description, show_default=default)


_reading, _training, _losses = (functools.partial(_option, panel) for panel in ("Reading", "Training", "Losses"))


@dataclasses.dataclass(frozen=True)
class RecipeOptions:
    """The fields of `jaxvae.training.Recipe`. One that is None takes its default, or the value that the run has."""

    size: Annotated[str | None, _reading("HEIGHTxWIDTH of a clip.", "256x256")] = None
    frames: Annotated[int | None, _reading("The length of a clip.", "17; 1 for image models and pictures")] = None
    fps: Fps = None
    crop: Annotated[Literal["random", "middle"] | None, _reading("Which part, at what scale.", "random")] = None
    held_out: Annotated[int | None, _reading("Files that are only scored.", "a fifth, from 1 to 4")] = None
    steps_per_read: Annotated[
        int | None, _reading("Steps that share one seek in a video.", "1; 16 frames' worth for image models")
    ] = None
    steps: Annotated[int | None, _training("Updates in all. Raise it to continue a run.", "2000")] = None
    train: Annotated[Literal["decoder", "both"] | None, _training("Both changes the latents.", "decoder")] = None
    batch: Annotated[int | None, _training("Clips at once, over all devices.", "2; 8 of one frame")] = None
    accumulate: Annotated[int | None, _training("Batches for each update.", "1")] = None
    learning_rate: Annotated[float | None, _training("Adam's peak rate.", "2e-05")] = None
    schedule: Annotated[Literal["cosine", "constant"] | None, _training("Of the rate.", "cosine")] = None
    warmup: Annotated[int | None, _training("Steps over which the rate rises.", "a twentieth of all")] = None
    ema: Annotated[float | None, _training("The decay of the weights' moving average; 0 for none.", "0.999")] = None
    seed: Annotated[int | None, _training("Decides the held-out files and the batches.", "0")] = None
    pixel_loss: Annotated[Literal["l1", "l2"] | None, _losses("Absolute or squared error.", "l1")] = None
    lpips_weight: Annotated[float | None, _losses("0 leaves LPIPS out, and its download.", "1.0")] = None
    kl_weight: Annotated[float | None, _losses("With --train both.", "0.0001")] = None
    adversarial_weight: Annotated[float | None, _losses("Adds a patch discriminator. Try 0.1.", "0.0")] = None
    adversarial_start: Annotated[int | None, _losses("Steps before it joins in.", "a tenth of all")] = None
    discriminator_learning_rate: Annotated[float | None, _losses("Its own rate.", "0.0002")] = None

    def given(self) -> dict[str, Any]:
        rate = parse_rate(self.fps, "--fps")
        parsed = {"size": None if self.size is None else parse_size(self.size), "fps": rate and float(rate)}
        return {name: value for name, value in (vars(self) | parsed).items() if value is not None}


def finetune(
    data: Data,
    run: Annotated[Path, Argument(metavar="RUN", help="A new folder, or that of the run to resume.")],
    model: Model,
    recipe: RecipeOptions,
    loading: LoadOptions,
    vgg: Vgg = None,
    mesh: Annotated[
        str | None, grouped("Running", "Like batch=2,height=2, or auto for all devices along the batch.")
    ] = None,
    devices: Annotated[
        int | None, grouped("Running", "How many devices --mesh auto may use. Implies it.", min=1)
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, grouped("Running", "Of the arithmetic. Default: the fastest that suits.")
    ] = None,
    remat: Annotated[bool, grouped("Running", "Recompute activations, to save memory.", "--remat")] = False,
    save_every: Annotated[int | None, _option("Running", "Steps between checkpoints.", "a tenth, 10 to 1000")] = None,
    distributed: Distributed = False,
    json: Json = False,
) -> None:
    """Fine-tune a model on your videos and pictures, into RUN/model. The same command resumes after a kill."""
    from jaxvae import metrics, training  # These are slow to import, and the other commands do without them.

    require_package("tensorboardX", "finetune")
    settings = recipe.given()
    training.Recipe(**settings)  # Every option is checked before a download starts.
    if distributed:
        join_job()
    chosen, vae = _mesh(mesh, devices), _load(model, loading, dtype)
    with timed() as timing, _watching() as watch, _explaining_failures():
        options: dict[str, Any] = {"mesh": chosen, "remat": remat, "save_every": save_every, "vgg": vgg or metrics.VGG}
        result = training.finetune(vae, data, run, name=model, watch=watch, **options, **settings)
    if result.waited > max(_MOST_WAITING * timing.seconds, 10):
        note(f"{result.waited:.0f} s went on waiting for files; raise --steps-per-read, or scale the files down first")
    if not result.history:
        note("no file was held out, so there are no scores or samples; `jaxvae evaluate` scores the result on any file")
    scores = {"before": result.history[0], "after": result.history[-1]} if result.history else {}
    facts = {
        "output": str(run / "model"),
        "steps": result.recipe.steps,
        **scores,
        "recipe": dataclasses.asdict(result.recipe),
        "dtype": vae.dtype.name,
        "device": jax.devices()[0].device_kind,
        "mesh": describe_mesh(chosen),
        "process": jax.process_index(),
        "waiting_seconds": result.waited,
        **vars(timing),
    }
    lines = [
        f"Wrote {run / 'model'}: {vae.family} after {result.recipe.steps} steps in {vae.dtype.name}",
        *(f"Held out, {when}: {in_a_line(row)}" for when, row in scores.items()),
        f"Time: {timing}",
    ]
    report(facts, lines, as_json=json)


def _mesh(text: str | None, count: int | None) -> Mesh | None:
    if text is None and count is None:
        return None
    if jax.distributed.is_initialized():
        jax.devices()  # Once JAX has started, a CPU is not divided as if this process had to hold the whole mesh.
    axes, devices = requested_devices(text, count)
    return make_mesh(axes or {"batch": len(devices)}, devices)


def _load(model: str, loading: LoadOptions, dtype: str | None) -> VAE:
    vae, read_weights = loading.load_later(model, dtype=dtype or "auto", param_dtype="float32")
    read_weights()
    return vae


@contextmanager
def _watching() -> Iterator[Callable[["Progress"], None]]:
    with ExitStack() as stack, progress("finetune (checking the files and compiling)", 1, "start") as starting:
        show = None

        def watch(now: "Progress") -> None:
            nonlocal show
            starting.close()
            if jax.process_index() != 0:
                return
            if show is None:
                show = stack.enter_context(long_progress("finetune", now.steps, "step", now.step))
                if now.step:
                    say(f"resumed after step {now.step}")
            if now.logs:
                show(now.step, loss=f"{now.logs['loss']:.5f}")
            if now.scores:
                say(f"step {now.step}, held out: {in_a_line(now.scores)}")

        yield watch


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise ValueError(str(error)) from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Pass --remat, trade --batch for --accumulate, lower --size or --frames, or split clips with --mesh"
        raise MemoryError(f"out of memory. {advice}") from error
