"""Declares the options that several commands share."""

import dataclasses
import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Argument, Option

from jaxvae import translation
from jaxvae.checkpoints import model_files
from jaxvae.families import Numerics
from jaxvae.models import VAE
from jaxvae.runtime.options import Direction
from jaxvae.video import LatentFormat, VideoReader
from jaxvae.video.caching import SourceFolder

MODEL_HELP = "A Hub id, a diffusers folder, a weights file, or 'demo'."

Model = Annotated[str, Option("--model", "-m", help=MODEL_HELP, show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the results as one JSON object.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace OUT even if it is not an earlier output from the same input.")
]
Rate = Annotated[
    str | None, Option(help="Plays the same frames at this rate, like 24 or 30000/1001. Default: the input's, or 25.")
]
FileFormat = Annotated[
    LatentFormat | None,
    Option("--format", help="Whose latent files to write. Default: jaxvae's; ComfyUI's for .latent."),
]


def grouped(panel: str, description: str, *names: str, **settings: Any) -> Any:
    """Returns an option that the help page shows in a named panel."""
    return Option(*names, help=description, rich_help_panel=panel, **settings)


Start = Annotated[float, grouped("Reading", "Seconds to skip.", min=0)]


Fps = Annotated[str | None, grouped("Reading", "Resamples to this rate by dropping or repeating frames.")]
Sizes = Annotated[list[str] | None, grouped("Reading", "HEIGHTxWIDTH. Give several, and each file takes the nearest.")]
Distributed = Annotated[bool, grouped("Running", "Join a job of several processes first.", "--distributed")]
Data = Annotated[Path, Argument(metavar="DATA", help="A video, a picture, or a folder with them at any depth.")]
Vgg = Annotated[
    str | None, Option(help="VGG-16's weights for LPIPS: a Hub id or a file.", show_default="timm/vgg16.tv_in1k")
]


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The keywords of `jaxvae.load` that pick a model out of its source."""

    family: Annotated[str | None, grouped("Checkpoint", "Where the weights cannot tell, like qwen-image or sdxl.")] = (
        None
    )
    config: Annotated[str | None, grouped("Checkpoint", "A diffusers config.json for a bare weights file.")] = None
    revision: Annotated[str | None, grouped("Checkpoint", "A Hub branch, tag or commit.")] = None
    subfolder: Annotated[str | None, grouped("Checkpoint", "The folder that holds the VAE.")] = None
    filename: Annotated[str | None, grouped("Checkpoint", "One weights file of a repository or folder.")] = None
    variant: Annotated[str | None, grouped("Checkpoint", "A variant of the weights, like fp16.")] = None
    prefix: Annotated[str | None, grouped("Checkpoint", "What the VAE's tensors start with in a larger file.")] = None

    def load_later(self, source: str, **numerics: Unpack[Numerics]) -> tuple[VAE, Callable[[], None]]:
        return translation.load_later(source, numerics, **vars(self))

    def files(self, source: str) -> list[Path]:
        """Returns the files of the model, which no output may replace."""
        location = {key: value for key, value in vars(self).items() if key not in ("family", "prefix")}
        return model_files(source, **location)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Which part of a clip is read, and at what size and rate."""

    start: Start = 0
    frames: Annotated[int | None, grouped("Reading", "The most frames to read.", min=1)] = None
    size: Annotated[str | None, grouped("Reading", "HEIGHTxWIDTH, like 480x832: scales and keeps the middle.")] = None
    fps: Fps = None
    rate: Rate = None

    def open(self, path: Path) -> VideoReader:
        size = None if self.size is None else parse_size(self.size)
        rate, fps = parse_rate(self.rate), parse_rate(self.fps, "--fps")
        return VideoReader(path, rate=rate, start=self.start, frames=self.frames, size=size, fps=fps)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Where and how a model runs."""

    mesh: Annotated[str | None, grouped("Running", "Like height=2,width=2, or auto. Default: one device.")] = None
    devices: Annotated[int | None, grouped("Running", "How many devices --mesh auto may use. Implies it.", min=1)] = (
        None
    )
    dtype: Annotated[
        str | None, grouped("Running", "float32, bfloat16 or float16. Default: the fastest that the model is right in.")
    ] = None
    chunk: Annotated[int | None, grouped("Running", "Latent frames per step; more takes more memory.", min=1)] = None
    memory: Annotated[str | None, grouped("Running", "A budget per device, like 12GiB, to choose the chunk from.")] = (
        None
    )
    tiles: Annotated[
        bool, grouped("Running", "Blend tiles as diffusers does: less memory, another result.", "--tiles")
    ] = False
    implementation: Annotated[str | None, grouped("Running", "A back end, like xla. Default: the fastest.")] = None
    precision: Annotated[str | None, grouped("Running", "'highest' makes float32 exact on an accelerator.")] = None
    timestep: Annotated[float | None, grouped("Running", "For LTX-Video's decoder. Default: 0.")] = None

    def check_effect(self, vae: VAE, directions: Sequence[Direction]) -> None:
        """Refuses the options that would have no effect on this model in these directions."""
        if self.timestep is not None and "decode" not in directions:
            raise ValueError("--timestep is for the decoder, and has no effect on encoding; drop it")
        has_steps = any(not (each.refusal or each.fixed) for each in map(vae.spec.streaming, directions))
        if self.chunk is not None and not (vae.is_framewise or has_steps):
            raise ValueError(f"--chunk has no effect on {vae.family}, whose steps cannot be chosen; drop it")


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of a dataclass parameter as an option of its own, and gathers them again for the call."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [p for name, p in parameters.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    vars(expanded)["__signature__"] = signature
    expanded.__annotations__ = {p.name: p.annotation for p in flat}
    return expanded


def list_sources(source: Path, for_videos: Mapping[str, object]) -> SourceFolder:
    """Lists the files. If all are pictures, it refuses any flag of `for_videos` that is given."""
    inputs = SourceFolder(source)
    for flag, is_given in for_videos.items():
        if is_given and inputs.holds_only_pictures:
            raise ValueError(f"{flag} is for videos, and has no effect on {source}, which holds only pictures; drop it")
    return inputs


def require_package(name: str, user: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise ValueError(f"{user} needs {name}; install it, or jaxvae's finetune extra, which has it")


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text)
    if match is None:
        raise ValueError(f"--size {text} is not a size; write HEIGHTxWIDTH, like 480x832")
    return int(match[1]), int(match[2])


def parse_rate(text: str | None, option: str = "--rate") -> Fraction | None:
    if text is None:
        return None
    try:
        rate = Fraction(text) if "/" in text else Fraction(float(text)).limit_denominator(1001)
    except (ValueError, ZeroDivisionError, OverflowError):
        rate = Fraction(0)
    if rate <= 0:
        raise ValueError(f"{option} {text} is not a frame rate; write it like 24, 12.5 or 30000/1001")
    return rate
