"""Finds what was set on a `PipelineVAE` after it was made, so that each setting takes effect or is refused."""

import dataclasses
import functools
import numbers
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from flax import nnx

from jaxvae.checkpoints import Paddings, copy_paddings_to_flax, differences, layer_changes, listing
from jaxvae.diffusers import _skeleton
from jaxvae.families import abstract_model, family_of
from jaxvae.models import VAE, Tiles
from jaxvae.runtime.config import Config

# Pipelines read these from the config or as attributes, and the autoencoder itself does not.
_READ_BY_PIPELINES = frozenset(
    {"scaling_factor", "shift_factor", "latents_mean", "latents_std", "invert_scale_latents", "batch_norm_eps"}
    | {"force_upcast", "latent_magnitude", "latent_shift", "sample_size", "sample_height", "sample_width"}
)
_SWITCHES = ("training", "use_slicing", "use_tiling", "gradient_checkpointing")

_TIME_SWITCHES = {"encode": "use_framewise_encoding", "decode": "use_framewise_decoding"}
_CALLED_METHODS = ("encode", "decode", "_encode", "forward", "enable_", "disable_")
_HALVES = ("encoder.", "decoder.")


@dataclasses.dataclass(frozen=True)
class InitialState:
    """Records what a `PipelineVAE` held when it was made."""

    model_config: Config
    config: Config
    attributes: Config
    buffers: dict[str, torch.Tensor]
    paddings: Paddings

    @classmethod
    def of(cls, skeleton: torch.nn.Module, vae: VAE) -> "InitialState":
        buffers = {name: buffer.clone() for name, buffer in skeleton.named_buffers()}
        return cls(
            vae.config, _config(skeleton), _attributes(skeleton), buffers, _layer_changes(skeleton, vae.config)[1]
        )

    def changed_buffers(self, skeleton: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Returns the buffers whose values differ by more than `.to()` could have rounded them."""
        now = {name: buffer for name, buffer in skeleton.named_buffers() if name in self.buffers and not buffer.is_meta}
        return {name: buffer for name, buffer in now.items() if not _is_rounded(buffer, self.buffers[name])}


def model_to_run(skeleton: torch.nn.Module, causal_field: str | None) -> VAE:
    """Returns the jaxvae model that computes what diffusers would with the skeleton's settings, or raises.

    `causal_field` is the config field that a call with `causal=True` switches on.
    """
    vae, paddings = skeleton.vae, checked_paddings(skeleton)
    config = Config({**vae.config, causal_field: True}) if causal_field else vae.config
    dtype = "float32" if skeleton.dtype == torch.float32 else vae.dtype.name
    if (config, dtype, paddings) == (vae.config, vae.dtype.name, skeleton._initial.paddings):
        return vae
    if family_of(vae) is None:
        raise ValueError(
            f"A VAE of your own cannot be made causal or changed from {vae.dtype.name} to float32 by a PipelineVAE. "
            "Build it so, and make a new PipelineVAE."
        )
    as_made = _built(vae.config, vae.dtype.name, vae.precision, Config(skeleton._initial.paddings))
    if changed := differences(vae, as_made):
        raise ValueError(
            f"This call needs the jaxvae model rebuilt with another padding, dtype or causality, which would lose the "
            f"changes made to it: {listing(changed, 4)}. Load it as it is needed, and make a new PipelineVAE."
        )
    return nnx.merge(nnx.graphdef(_built(config, dtype, vae.precision, Config(paddings))), nnx.state(vae))


def checked_paddings(skeleton: torch.nn.Module) -> Paddings:
    """Returns the padding modes of the convolutions, after refusing each setting that would have no effect."""
    initial: InitialState = skeleton._initial
    changes, paddings = _layer_changes(skeleton, initial.model_config)
    changes += [*_own_changes(skeleton, initial), *_weight_changes(skeleton, initial)]
    if changes:
        raise ValueError(
            f"This PipelineVAE was changed in ways that cannot reach its jaxvae model: {listing(changes, 6)}. Undo "
            "that. To change weights, call jaxvae.checkpoints.load_state_dict(pipe.vae.vae, weights). For another "
            "model, make a new PipelineVAE."
        )
    return paddings


@functools.lru_cache(8)
def _built(config: Config, dtype: str, precision: str | None, paddings: Config) -> VAE:
    model = abstract_model(config, dtype=dtype, precision=precision)
    copy_paddings_to_flax(model, paddings)
    return model


def _layer_changes(skeleton: torch.nn.Module, config: Config) -> tuple[list[str], Paddings]:
    return layer_changes(skeleton, _untouched(skeleton._original, config), harmless_hook=_skeleton.is_call_guard)


@functools.lru_cache(8)
def _untouched(original: type, config: Config) -> torch.nn.Module:
    """Returns diffusers' own module for a config, without memory behind its tensors."""
    with torch.device("meta"):
        return original(**_skeleton.constructor_arguments(original, config))


def _own_changes(skeleton: torch.nn.Module, initial: InitialState) -> Iterator[str]:
    """Yields the changes to the skeleton's config, attributes and methods, as opposed to those of its layers."""
    if skeleton.vae.config != initial.model_config:
        yield "vae is a model of another config"
    if skeleton.dtype == torch.float64:
        yield "its dtype is float64"
    for name, value in _config(skeleton).items():
        if name not in _READ_BY_PIPELINES and initial.config.get(name, value) != value:
            yield f"config.{name} is {value!r:.60}, not {initial.config[name]!r}"
    for name, value in _attributes(skeleton).items():
        if name not in initial.attributes:
            if value and name.startswith(("tile_", "use_")) and name not in _SWITCHES:
                yield f"{name} is no setting of {skeleton._original.__name__}"
        elif value != initial.attributes[name] and not _takes_effect(name, skeleton.vae):
            reason = ", and jaxvae takes long clips in exact chunks anyway" if name in _TIME_SWITCHES.values() else ""
            yield f"{name} is {value!r:.60}, not {initial.attributes[name]!r}{reason}"
    for name, value in vars(skeleton).items():
        is_method = callable(value) and hasattr(skeleton._original, name) and not hasattr(diffusers.ModelMixin, name)
        if is_method and not name.startswith(_CALLED_METHODS):
            yield f"{name} was replaced"


def _takes_effect(name: str, vae: VAE) -> bool:
    if name in _TIME_SWITCHES.values():
        return _tiles_in_time(vae)
    return name in _SWITCHES or name in _READ_BY_PIPELINES or name.startswith("tile_")


def _weight_changes(skeleton: torch.nn.Module, initial: InitialState) -> Iterator[str]:
    """Yields the parameters that no longer hold only the placeholder value, and the buffers that only layers read."""
    alike = defaultdict(list)
    for name, parameter in skeleton.named_parameters():
        if parameter.requires_grad and torch.is_grad_enabled() and ".to_qkv." not in name:
            yield f"{name} requires a gradient"
        if not parameter.is_meta:
            alike[parameter.device, parameter.dtype].append((name, parameter.detach().flatten()))
    for group in alike.values():  # One comparison for all of them spares a GPU hundreds of round trips.
        if (torch.cat([values for _, values in group]).float() != _skeleton.PLACEHOLDER).any():
            yield from (f"{name} was written to" for name, x in group if (x.float() != _skeleton.PLACEHOLDER).any())
    yield from (f"{name} was written to" for name in initial.changed_buffers(skeleton) if name.startswith(_HALVES))


def _is_rounded(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.shape == before.shape and torch.allclose(now.float(), before.to(now.device).float(), 2**-7, 2**-24)


def _config(skeleton: torch.nn.Module) -> Config:
    """Reads each field as an attribute, since that is how people assign to one."""
    fields = {name: getattr(skeleton.config, name) for name in skeleton.config if not name.startswith("_")}
    return Config({name: value for name, value in fields.items() if _is_plain(value)})


def _attributes(skeleton: torch.nn.Module) -> Config:
    return Config({name: value for name, value in vars(skeleton).items() if name[0] != "_" and _is_plain(value)})


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, numbers.Number | str | None)


def tiles_of(skeleton: torch.nn.Module, vae: VAE, direction: str) -> Tiles | bool:
    """Returns the tiles that diffusers would use. They are read from attributes, which differ from class to class."""
    sizes: dict[str, Any] = {}
    if getattr(skeleton, "use_tiling", False):
        sides = [_side(skeleton, name, vae.space_ratio, direction) for name in ("height", "width")]
        sizes["size"], sizes["stride"] = zip(*sides, strict=True)
    if getattr(skeleton, _TIME_SWITCHES[direction], False) and _tiles_in_time(vae):
        sizes["frames"], sizes["frame_stride"] = (
            skeleton.tile_sample_min_num_frames,
            skeleton.tile_sample_stride_num_frames,
        )
    return Tiles(**sizes) if sizes else False


def _tiles_in_time(vae: VAE) -> bool:
    """Returns whether jaxvae has diffusers' tiles along time for this model."""
    return vae.tiles is not None and vae.tiles.frames is not None


def _side(skeleton: torch.nn.Module, side: str, ratio: int, direction: str) -> tuple[int, int]:
    """Returns a tile's size and stride along the height or the width, in pixels."""
    size_name = _first(skeleton, f"tile_sample_min_{side}", "tile_sample_min_size") or "tile_sample_min_size"
    size = getattr(skeleton, size_name)
    size = size[0] if isinstance(size, list | tuple) else size
    if not size:
        raise ValueError(
            f"The size of this model's tiles is not known. Load it with family=, or set {size_name} in pixels and "
            "tile_latent_min_size in latents."
        )
    # Some classes keep the size twice. Where the two disagree, diffusers joins tiles that do not belong side by side.
    latent_name = _first(skeleton, f"tile_latent_min_{side}", "tile_latent_min_size")
    latents = size // ratio
    if latent_name and getattr(skeleton, latent_name) * ratio != size:
        raise ValueError(
            f"{size_name} is {size} and {latent_name} is {getattr(skeleton, latent_name)}, but they must give one "
            f"size, at {ratio} pixels for each latent. Set both, such as to {latents * ratio} and {latents}."
        )
    if (shared := getattr(skeleton, f"tile_sample_min_overlap_{side}", None)) is not None:
        return size, size - shared
    if (factor_name := _first(skeleton, f"tile_overlap_factor_{side}", "tile_overlap_factor")) is None:
        return size, getattr(skeleton, f"tile_sample_stride_{side}")

    # diffusers rounds the step from tile to tile on the input's side, and the part that it keeps on the output's.
    factor = getattr(skeleton, factor_name)
    if direction == "encode":
        step, kept = int(size * (1 - factor)), ratio * (latents - int(latents * factor))
    else:
        step, kept = ratio * int(latents * (1 - factor)), size - int(size * factor)
    if step != kept:
        raise ValueError(
            f"With {factor_name}={factor}, tiles of {size} pixels would start {step} apart but cover {kept} each. "
            f"Choose a factor that makes the overlap a multiple of {ratio} pixels."
        )
    return size, step


def _first(skeleton: torch.nn.Module, *names: str) -> str | None:
    return next((name for name in names if hasattr(skeleton, name)), None)
