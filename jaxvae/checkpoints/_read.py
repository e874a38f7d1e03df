"""A checkpoint in any supported form, as a diffusers config and lazily read tensors with diffusers' names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxvae.checkpoints._config import check_class, settle_config
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._files import read_json
from jaxvae.checkpoints._names import to_diffusers
from jaxvae.checkpoints._published import check_family
from jaxvae.checkpoints._select import architecture_of, select_vae
from jaxvae.checkpoints._sources import Located, locate
from jaxvae.checkpoints._tensor import Tensors

ConfigOption = Mapping[str, Any] | str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What is needed to build a model and fill it. No tensor has been read yet."""

    config: dict[str, Any]
    tensors: Tensors
    where: str


def read_checkpoint(
    source: str | os.PathLike[str],
    *,
    family: str | None = None,
    config: ConfigOption = None,
    prefix: str | None = None,
    **location: str | None,
) -> Checkpoint:
    """Takes the arguments of `load` that say where the weights are and what they are."""
    check_family(family)
    overrides = _overrides(config)
    return interpret(locate(source, **location), family=family, overrides=overrides, prefix=prefix)


def interpret(
    located: Located,
    *,
    family: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    prefix: str | None = None,
) -> Checkpoint:
    """Picks out the VAE's tensors, renames them, and settles the config."""
    contents, where = located.contents, located.where
    vae = select_vae(contents.tensors, where, prefix)
    architecture = architecture_of(vae, where)
    vae = to_diffusers(vae, architecture)
    config = settle_config(
        contents, vae, architecture, stated=located.config, overrides=overrides or {}, family=family, where=where
    )
    return Checkpoint(config, vae, where)


def _overrides(config: ConfigOption) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(os.path.expanduser(config)))
    if config is not None and not isinstance(config, Mapping):
        raise CheckpointError(f"config must be a mapping of fields or the path of a config.json, but got {config!r}.")
    check_class(config or {}, "config=")
    return config or {}
