"""A checkpoint in any supported form, as a diffusers config and lazily read tensors with diffusers' names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxvae.checkpoints._config import check_class, named_family, settle_config, settle_family
from jaxvae.checkpoints._folding import folded
from jaxvae.checkpoints._rewriting import renamed
from jaxvae.checkpoints._rows import with_saved_rows
from jaxvae.checkpoints._select import check_halves, check_variant, select_vae
from jaxvae.checkpoints._sources import Located, locate
from jaxvae.checkpoints.errors import CheckpointError, blaming
from jaxvae.checkpoints.formats import Contents, Tensors, read_json
from jaxvae.families.common.evidence import Evidence
from jaxvae.families.common.record import Family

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
    if family is not None:
        named_family(family)  # A misspelt one is refused before anything is downloaded.
    overrides = _overrides(config)
    return interpret(locate(source, any_model=False, **location), family=family, overrides=overrides, prefix=prefix)


def interpret(
    located: Located,
    *,
    family: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    prefix: str | None = None,
) -> Checkpoint:
    """Picks out the VAE's tensors, renames them, and settles the config."""
    contents, where, stated, overrides = located.contents, located.where, located.config, overrides or {}
    if "_class_name" in overrides:  # The caller's is a whole config.
        stated, overrides = dict(overrides), {}
    vae = select_vae(contents.tensors, where, prefix)
    with blaming(where):
        record = settle_family(_evidence(vae, contents), stated, family, where)
        vae = with_saved_names(vae, contents, record, where)
        vae = folded(vae, output_axis=lambda name: 0, kept=lambda name: False).tensors
        evidence = dataclasses.replace(_evidence(vae, contents), filename=os.path.basename(where))
        config = settle_config(evidence, record, stated=stated, overrides=overrides, name=family, where=where)
        vae = with_saved_rows(vae, record, config).tensors
    return Checkpoint(config, vae, where)


def with_saved_names(vae: Tensors, contents: Contents, family: Family, where: str) -> Tensors:
    """Gives the tensors that were selected from `contents` the names that their family saves them under."""
    check_variant(vae, family, where)
    table = family.rename(_evidence(vae, contents))
    vae = renamed(vae, lambda name: None if name in family.unused else table(name)).tensors
    if not family.halves_load_alone:
        check_halves(vae, where)
    return vae


def _evidence(vae: Tensors, contents: Contents) -> Evidence:
    shapes, neighbours = ({name: tensor.shape for name, tensor in each.items()} for each in (vae, contents.tensors))
    return Evidence(shapes, neighbours, contents.metadata)


def _overrides(config: ConfigOption) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(os.path.expanduser(config)))
    if config is not None and not isinstance(config, Mapping):
        raise CheckpointError(f"config must be a mapping of fields or the path of a config.json, but got {config!r}.")
    check_class(config or {}, "config=")
    return config or {}
