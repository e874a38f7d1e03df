"""Describes how other tools store a family's latents and weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxvae.families.common.checkpoint import RenameTable
from jaxvae.runtime.config import Config

LatentSpace = Literal["raw", "normalized"]
"""Whether latents are as `encode` gives them, or as `normalize` does."""


class Musubi(NamedTuple):
    """One of musubi-tuner's architectures, with the `name` in its files' metadata and the `suffix` of their names."""

    name: str
    suffix: str
    scale: LatentSpace
    names_frames: bool = True
    """Whether its tensor is called `latents_FxHxW_dtype`, or leaves the frames out."""
    fits: Callable[[Config], bool] = lambda config: True
    """Tells whether it takes the latents of a model with this config, where a family has several latent spaces."""


@dataclasses.dataclass(frozen=True)
class SingleFile:
    """The one safetensors file that ComfyUI loads as a VAE. It goes by a few names and shapes, and assumes the rest."""

    widths: Mapping[str, Any]
    """Config fields that fix the shapes of its tensors. ComfyUI fails to load a file that has other shapes."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Config fields that ComfyUI assumes. It would load a model with other values, and run it wrongly."""
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    """The dtypes of weights that ComfyUI runs rightly. The first is the default."""
    refusal: Callable[[str], str | None] = lambda filename: None
    """Gives any other reason why ComfyUI would run a file of that name wrongly."""
    names: RenameTable = dataclasses.field(default_factory=RenameTable)
    """Renames tensors from their saved names to those in this file."""
    unit_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Regular expressions for the saved names of tensors to which it adds so many trailing axes of length 1."""
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interop:
    """How ComfyUI and musubi-tuner store a family. What is left out is not known, and is then asked for or refused."""

    comfyui: LatentSpace | None = None
    """The space in which ComfyUI keeps its latents."""
    musubi: tuple[Musubi, ...] = ()
    """The architectures that use the family. Files are written for the first."""
    distilled_on: LatentSpace | None = None
    """Says which of a large model's latents a tiny autoencoder takes in their place. It is None for a large model."""
    single_file: Callable[[Config], SingleFile] | None = None
