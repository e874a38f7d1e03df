"""Finds what was set on a `PipelineVAE` after it was made, so that each setting takes effect or is refused."""

import dataclasses
import functools
import inspect
import numbers
from collections import defaultdict
from collections.abc import Iterator

import diffusers
import torch
from flax import nnx

from jaxvae.checkpoints import Paddings, apply_paddings, differences, layer_changes, listing
from jaxvae.diffusers import _shell
from jaxvae.diffusers._tiles import TIME_SWITCHES, tiles_in_time
from jaxvae.families import abstract_model, family_of
from jaxvae.models import VAE
from jaxvae.runtime.config import Config

# Pipelines read these from the config or as attributes, and the autoencoder itself does not.
_READ_BY_PIPELINES = frozenset(
    {"scaling_factor", "shift_factor", "latents_mean", "latents_std", "invert_scale_latents", "batch_norm_eps"}
    | {"force_upcast", "latent_magnitude", "latent_shift", "sample_size", "sample_height", "sample_width"}
)
_SWITCHES = ("training", "use_slicing", "use_tiling", "gradient_checkpointing")
_CALLED_METHODS = ("encode", "decode", "_encode", "forward", "enable_", "disable_")
_HALVES = ("encoder.", "decoder.")


@dataclasses.dataclass(frozen=True)
class AsMade:
    """Records what a `PipelineVAE` held when it was made."""

    model_config: Config
    config: Config
    attributes: Config
    buffers: dict[str, torch.Tensor]
    paddings: Paddings

    @classmethod
    def of(cls, shell: torch.nn.Module, vae: VAE) -> "AsMade":
        buffers = {name: buffer.clone() for name, buffer in shell.named_buffers()}
        return cls(vae.config, _config(shell), _attributes(shell), buffers, _layer_changes(shell, vae.config)[1])

    def changed_buffers(self, shell: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Returns the buffers whose values differ by more than `.to()` could have rounded them."""
        now = {name: buffer for name, buffer in shell.named_buffers() if name in self.buffers and not buffer.is_meta}
        return {name: buffer for name, buffer in now.items() if not _is_rounded(buffer, self.buffers[name])}


def model_to_run(shell: torch.nn.Module, causal_field: str | None) -> VAE:
    """Returns the jaxvae model that computes what diffusers would with the shell's settings, or raises.

    `causal_field` is the config field that a call with `causal=True` switches on.
    """
    vae, paddings = shell.vae, checked_paddings(shell)
    config = Config({**vae.config, causal_field: True}) if causal_field else vae.config
    dtype = "float32" if shell.dtype == torch.float32 else vae.dtype.name
    if (config, dtype, paddings) == (vae.config, vae.dtype.name, shell._as_made.paddings):
        return vae
    if family_of(vae) is None:
        raise ValueError(
            f"A VAE of your own cannot be made causal or changed from {vae.dtype.name} to float32 by a PipelineVAE. "
            "Build it so, and make a new PipelineVAE."
        )
    as_made = _built(vae.config, vae.dtype.name, vae.precision, Config(shell._as_made.paddings))
    if changed := [path for path in differences(vae, as_made) if not path.startswith("tiles")]:
        raise ValueError(
            f"This call needs the jaxvae model rebuilt with another padding, dtype or causality, which would lose the "
            f"changes made to it: {listing(changed, 4)}. Load it as it is needed, and make a new PipelineVAE."
        )
    return nnx.merge(nnx.graphdef(_built(config, dtype, vae.precision, Config(paddings))), nnx.state(vae))


def checked_paddings(shell: torch.nn.Module) -> Paddings:
    """Returns the padding modes of the shell's convolutions, after refusing each setting that would have no effect."""
    made: AsMade = shell._as_made
    changes, paddings = _layer_changes(shell, made.model_config)
    changes += [*_own_changes(shell, made), *_weight_changes(shell, made)]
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
    apply_paddings(model, paddings)
    return model


def _layer_changes(shell: torch.nn.Module, config: Config) -> tuple[list[str], Paddings]:
    return layer_changes(shell, _untouched(shell._original, config), harmless_hook=_shell.is_call_guard)


@functools.lru_cache(8)
def _untouched(original: type, config: Config) -> torch.nn.Module:
    """Returns diffusers' own module for a config, without memory behind its tensors."""
    accepted = inspect.signature(original).parameters
    with torch.device("meta"):
        return original(**{name: value for name, value in _shell.thawed(config).items() if name in accepted})


def _own_changes(shell: torch.nn.Module, made: AsMade) -> Iterator[str]:
    """Yields the changes to the shell's config, attributes and methods, as opposed to those of its layers."""
    if shell.vae.config != made.model_config:
        yield "vae is a model of another config"
    if shell.dtype == torch.float64:
        yield "its dtype is float64"
    for name, value in _config(shell).items():
        if name not in _READ_BY_PIPELINES and made.config.get(name, value) != value:
            yield f"config.{name} is {value!r:.60}, not {made.config[name]!r}"
    for name, value in _attributes(shell).items():
        if name not in made.attributes:
            if value and name.startswith(("tile_", "use_")) and name not in _SWITCHES:
                yield f"{name} is no setting of {shell._original.__name__}"
        elif value != made.attributes[name] and not _takes_effect(name, shell.vae):
            reason = ", and jaxvae takes long clips in exact chunks anyway" if name in TIME_SWITCHES.values() else ""
            yield f"{name} is {value!r:.60}, not {made.attributes[name]!r}{reason}"
    for name, value in vars(shell).items():
        is_method = callable(value) and hasattr(shell._original, name) and not hasattr(diffusers.ModelMixin, name)
        if is_method and not name.startswith(_CALLED_METHODS):
            yield f"{name} was replaced"


def _takes_effect(name: str, vae: VAE) -> bool:
    if name in TIME_SWITCHES.values():
        return tiles_in_time(vae)
    return name in _SWITCHES or name in _READ_BY_PIPELINES or name.startswith("tile_")


def _weight_changes(shell: torch.nn.Module, made: AsMade) -> Iterator[str]:
    """Yields the parameters that no longer hold only the placeholder value, and the buffers that only layers read."""
    alike = defaultdict(list)
    for name, parameter in shell.named_parameters():
        if parameter.requires_grad and torch.is_grad_enabled() and ".to_qkv." not in name:
            yield f"{name} requires a gradient"
        if not parameter.is_meta:
            alike[parameter.device, parameter.dtype].append((name, parameter.detach().flatten()))
    for group in alike.values():  # One comparison for all of them spares a GPU hundreds of round trips.
        if (torch.cat([values for _, values in group]).float() != _shell.PLACEHOLDER).any():
            yield from (
                f"{name} was written to" for name, values in group if (values.float() != _shell.PLACEHOLDER).any()
            )
    yield from (f"{name} was written to" for name in made.changed_buffers(shell) if name.startswith(_HALVES))


def _is_rounded(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.shape == before.shape and torch.allclose(now.float(), before.to(now.device).float(), 2**-7, 2**-24)


def _config(shell: torch.nn.Module) -> Config:
    """Reads each field as an attribute, since that is how people assign to one."""
    fields = {name: getattr(shell.config, name) for name in shell.config if not name.startswith("_")}
    return Config({name: value for name, value in fields.items() if _is_plain(value)})


def _attributes(shell: torch.nn.Module) -> Config:
    return Config({name: value for name, value in vars(shell).items() if name[0] != "_" and _is_plain(value)})


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, numbers.Number | str | None)
