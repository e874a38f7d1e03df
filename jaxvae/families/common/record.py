"""All that is known about a family, apart from its network."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from flax import nnx

from jaxvae.families.common.evidence import Evidence, Fields
from jaxvae.families.common.exchange import Exchange
from jaxvae.families.common.names import Rows, Substitutions, Table
from jaxvae.families.common.networks import Networks
from jaxvae.runtime.config import Config, as_type, type_of
from jaxvae.runtime.pixels import PixelScale
from jaxvae.runtime.tiles import Tiles

_SCALING_TYPES = {
    **dict.fromkeys(("scaling_factor", "shift_factor"), float | None),
    **dict.fromkeys(("latents_mean", "latents_std"), list[float] | None),
}


class Match(enum.IntEnum):
    """How well a file's tensors fit a family. The best match is taken."""

    NO = 0
    POSSIBLE = 1
    """Only `family=` chooses this family. If no family fits better, the caller is asked."""
    LIKELY = 2
    """Two families may both be likely only if they compute the same. The first is then taken."""
    EVIDENT = 3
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

    class_name: str
    """The config's `_class_name`."""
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

    landmark: str = r"(en|de)coder\.conv_(in|out)(\.conv)?\.weight"
    """A regular expression for a whole tensor name, in any layout. What comes before it in a file is a prefix."""
    match: Callable[[Evidence], Match]
    """Looks at tensors as the file names them, less the prefix."""
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions for the names that betray an unsupported relative, and what to call it."""
    unused: frozenset[str] = frozenset()
    """Names of tensors that files hold and nothing reads."""
    config_tensors: frozenset[str] = frozenset()
    """Names of tensors in which some files keep the config field of the same name."""
    rename: Callable[[Evidence], Table] = lambda evidence: Table()
    """From the names of other layouts to the saved ones."""
    rows: Callable[[Evidence, Fields], Mapping[str, Rows]] = lambda evidence, config: {}
    """After `rename` and `infer`: the saved tensors that a layout keeps fused, or with their rows in another order."""
    infer: Callable[[Evidence], Fields]
    """The config's fields, from tensors with their saved names. It leaves the scaling of latents as None."""
    halves_load_alone: bool = False
    """Whether a file may lack the encoder or the decoder. The config must then tell the network to leave it None."""
    paths: Substitutions = ()
    """From the name that `state_dict` would give a tensor of any model to its saved name, where they differ."""
    ranks: Sequence[tuple[str, int]] = ()
    """Tensors that are saved with another number of trailing unit axes. The first pattern found gives the rank."""
    flat_taps: Sequence[tuple[str, Literal["earliest first", "latest first"]]] = ()
    """3-D kernels that are saved as 2-D ones, with their taps in time side by side along the input channels."""

    # Its published weights.

    scaling: Scaling | None = None
    """None if the releases disagree, or the weights hold it."""
    releases: Mapping[str, Scaling] = dataclasses.field(default_factory=dict)
    """More names for `family=`: models of the same shapes that scale their latents differently."""
    release: Callable[[Evidence, Fields], str | None] = lambda evidence, config: None
    """Which of them a file holds, if it says."""

    exchange: Exchange = dataclasses.field(default_factory=Exchange)
    """How ComfyUI and musubi-tuner keep its latents and weights."""

    # Running it.

    for_pictures: bool = False
    """Whether a video model was trained on single frames."""
    overflows_float16: Callable[[Config], bool] = lambda config: False
    """Whether its activations can pass float16's range. A float16 model then computes in float32."""
    keeps_float32: Callable[[tuple[Any, ...]], bool] = lambda path: False
    """Whether the parameter at a path of attributes stays in float32 in a model of half precision."""
    trial_options: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """Options for `decode` under which a comparison reaches every weight."""
    their_pixels: PixelScale | None = None
    """What diffusers' class takes and gives in place of pixels in [-1, 1]."""
    tiles: Callable[[Config], Tiles | None] = lambda config: None
    """diffusers' default tiles."""
    pipeline_attributes: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """What diffusers' pipelines read from it where no class there supplies that, by dotted name: "config.z_dim"."""

    def typed(self, config: Mapping[str, Any]) -> Fields:
        """Returns `config` with each known field in its proper type. A value of another kind is refused by name."""
        types, typed = {**_SCALING_TYPES, **self.types}, dict(config)
        for name, default in self.defaults.items():
            if name in config:
                typed[name] = as_type(name, config[name], types.get(name) or type_of(default))
        return typed
