"""Describes a family: its config, its checkpoints, and the networks that it builds."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, RowSelection, Substitutions
from jaxvae.families.common.interop import Interop
from jaxvae.nn import Layer
from jaxvae.runtime.config import LOOK_ALIKES, Config, as_type, type_of
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.pixels import PixelScale
from jaxvae.runtime.spec import Spec, Statistic
from jaxvae.runtime.tiles import Tiles

_SCALING_TYPES = {
    **dict.fromkeys(("scaling_factor", "shift_factor"), float | None),
    **dict.fromkeys(("latents_mean", "latents_std"), list[float] | None),
}


class Buffer(nnx.Variable[jax.Array]):
    """An array that is stored with the weights but not trained. It keeps its dtype, which may be an integer."""


class Networks(NamedTuple):
    """The parts of a model. The registry adds the family's name, the config and the caller's dtype to the `Spec`."""

    spec: Spec
    encoder: Layer | None
    decoder: Layer | None
    attributes: Mapping[str, nnx.Module | nnx.Variable[jax.Array]] = MappingProxyType({})
    """Weights that belong to neither network, by the name of the model's attribute for each."""

    def with_spec(self, **changes: Any) -> "Networks":
        return self._replace(spec=dataclasses.replace(self.spec, **changes))


def scale_from_std(std: tuple[float, ...] | None, factor: float | None = 1.0) -> Statistic:
    """Returns the scale that divides each channel by its deviation and multiplies it by `factor`, if both are known."""
    return None if std is None or factor is None else tuple(factor / value if value else float("inf") for value in std)


def usual_spec(config: Config, space_ratio: int, frames: FrameRatio | None, **more: Any) -> Spec:
    """Returns the `Spec` of a model whose config names its channels and its latents' scale in diffusers' usual way."""
    channels = {"pixel_channels": config.in_channels, "decoded_channels": config.get("out_channels")}
    fields = {"latent_channels": config.latent_channels, **channels, "scale": config.get("scaling_factor"), **more}
    return Spec(space_ratio=space_ratio, frames=frames, **fields)


class Match(enum.IntEnum):
    """How well a file's tensors fit a family. The best match is taken."""

    NO = 0
    POSSIBLE = 1
    """Only `family=` chooses this family. If no family fits better, the caller is asked."""
    LIKELY = 2
    """Two families may both be likely only if they compute the same. The first is then taken."""
    HINTED = 3
    """The file's name or its other tensors speak for it, though `family=` may still choose a look-alike."""
    CERTAIN = 4
    """It has tensors that rule out the families that it otherwise resembles."""


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The published config `fields` that lead to a diffusion model's latents, which weights do not reveal.

    They hold only for a model whose config has `latent_channels` in the field `width_field`.
    """

    latent_channels: int
    fields: Mapping[str, Any]
    width_field: str = "latent_channels"
    encoder: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The published encoder's widths. Another encoder gets this scaling only if the caller names the family."""
    tiles: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The published fields that set the size of a tile, where releases disagree about them."""

    def applies_to(self, config: Mapping[str, Any]) -> bool:
        return config.get(self.width_field, self.latent_channels) == self.latent_channels

    def fits_encoder(self, config: Mapping[str, Any]) -> bool:
        """Returns whether `config` has the published encoder's widths."""
        return Config({name: config.get(name) for name in self.encoder}) == Config(self.encoder)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """One value of `vae.family`. A tensor's "saved name" is the one that `save` writes: diffusers', if it has one."""

    name: str
    networks: Callable[[Config, np.dtype, nnx.Rngs], Networks]
    """Builds the networks and their `Spec`. Keys must come from `rngs.params()` alone."""

    # Its config.

    class_name: str  # The config's `_class_name`.
    in_diffusers: bool = True
    """Whether diffusers has that class. If not, the name is jaxvae's own, for the folders that `save` writes."""
    describes: Callable[[Mapping[str, Any]], bool] = lambda config: True
    """Tells the families of one class apart."""
    defaults: Mapping[str, Any]
    types: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The types of the fields whose defaults do not show them, such as `int | None`. Scaling may always be None."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Fields that are implemented at one value only."""
    ignored: frozenset[str] = frozenset()
    """Fields that have no effect, and are dropped."""
    unread_scaling: Callable[[Mapping[str, Any]], tuple[str, ...]] = lambda config: ()
    """Gives the fields of scaling that a config may hold, but that neither the pipelines nor `normalize` then read."""
    authors_configs: Mapping[str, Callable[[Mapping[str, Any]], Fields]] = dataclasses.field(default_factory=dict)
    """Other values of `_class_name`, each with a function from such a config to fields of ours."""

    # Its files.

    marker_tensor: str = r"(en|de)coder\.conv_(in|out)(\.conv)?\.weight"
    """A regular expression for a whole tensor name, in any layout. What comes before it in a file is a prefix."""
    match: Callable[[CheckpointInfo], Match]
    """Says how well a file's tensors fit. It sees them as the file names them, less the prefix."""
    unsupported_variants: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Maps a regular expression for the tensor names that only an unsupported relative has to what it is called."""
    unused: frozenset[str] = frozenset()
    """Names of tensors that files hold and nothing reads."""
    config_tensors: frozenset[str] = frozenset()
    """Names of tensors in which some files keep the config field of the same name."""
    rename: Callable[[CheckpointInfo], RenameTable] = lambda info: RenameTable()
    """Gives the table from the names of other layouts to the saved ones."""
    rows: Callable[[CheckpointInfo, Fields], Mapping[str, RowSelection]] = lambda info, config: {}
    """Gives the saved tensors that a layout keeps fused or with reordered rows. It runs after `rename` and `infer`."""
    infer: Callable[[CheckpointInfo], Fields]
    """Gives the config's fields from tensors with their saved names. It leaves the scaling of latents as None."""
    halves_load_alone: bool = False
    """Whether a file may lack the encoder or the decoder. The config must then tell the network to leave it None."""
    paths: Substitutions = ()
    """Turns the name that `state_dict` would give a tensor of any model into its saved name, where they differ."""
    ranks: Sequence[tuple[str, int]] = ()
    """Tensors that are saved with another number of trailing unit axes. The first pattern found gives the rank."""
    flat_taps: Sequence[tuple[str, Literal["earliest first", "latest first"]]] = ()
    """3-D kernels that are saved as 2-D ones, with their taps in time side by side along the input channels."""

    # Its published weights.

    scaling: Scaling | None = None
    """The published scaling of latents. It is None if the releases disagree, or if the weights hold it."""
    releases: Mapping[str, Scaling] = dataclasses.field(default_factory=dict)
    """More names for `family=`: models of the same shapes that scale their latents differently."""
    release: Callable[[CheckpointInfo, Fields], str | None] = lambda info, config: None
    """Gives the name of the release that a file holds, if the file shows that."""

    interop: Interop = dataclasses.field(default_factory=Interop)

    # Running it.

    is_framewise: bool = False
    """Whether a video model was trained on single frames."""
    is_convolutional: bool = True
    """Whether convolutions do its work, so that scaling their operands keeps float16 from overflowing."""
    suits_bfloat16: Callable[[Config], bool] = lambda config: True
    """Whether bfloat16 is accurate enough for `dtype="auto"` to choose it."""
    has_sensitive_encoder: bool = False
    """Whether its authors keep the encoder in float32 in a model of half precision, as `dtype="auto"` then does."""
    keeps_float32: Callable[[tuple[Any, ...]], bool] = lambda path: False
    """Whether the parameter at a path of attributes stays in float32 in a model of half precision."""
    parity_options: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """Gives the options for `decode` under which `jaxvae.testing.compare` reaches every weight."""
    pixel_scale: PixelScale | None = None
    """The scale of the pixels that diffusers' class takes and gives, if it is not [-1, 1]."""
    tiles: Callable[[Config], Tiles | None] = lambda config: None
    """Gives diffusers' default tiles."""
    pipeline_attributes: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """Gives what pipelines read from a model that has no class in diffusers, by dotted name: "config.z_dim"."""

    def typed(self, config: Mapping[str, Any]) -> Fields:
        """Returns `config` with each known field in its proper type. A value of another kind is refused by name."""
        types, typed = {**_SCALING_TYPES, **self.types}, dict(config)
        for name, default in self.defaults.items():
            if name in config:
                typed[name] = as_type(name, config[name], types.get(name) or type_of(default))
        return typed

    def complete_config(self, config: Mapping[str, Any]) -> Config:
        """Fills in the defaults and drops what has no effect. Refuses any field that might change the arithmetic."""
        known = self.defaults.keys() | self.fixed.keys()
        fields = {name: value for name, value in self.typed(config).items() if name in known or value is not None}
        fields = {name: value for name, value in fields.items() if not (name.startswith("_") or name in self.ignored)}
        if unknown := sorted(fields.keys() - known):
            raise ValueError(
                f"The config of this {self.class_name} has fields that jaxvae does not know: "
                f"{ {name: fields[name] for name in unknown} }. They may change the result, so they are not ignored. "
                f"If you know that they do not, set them to None: load(..., config={dict.fromkeys(unknown)})."
            )
        look_alikes = {LOOK_ALIKES: config[LOOK_ALIKES]} if config.get(LOOK_ALIKES) else {}
        given = Config({"_class_name": self.class_name, **look_alikes, **self.defaults, **fields})
        for name, value in self.fixed.items():
            given.require(name, given.get(name, value) == value, f"{name}={value!r}")
        return Config({**given, **self.fixed})
