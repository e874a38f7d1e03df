"""Reads a checkpoint in any supported form as a diffusers config, and lazily read tensors with diffusers' names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvae.checkpoints._config import check_class, look_alikes, named_family, resolve_config, resolve_family
from jaxvae.checkpoints._conversions import renamed, with_saved_rows
from jaxvae.checkpoints._errors import CheckpointError, naming_checkpoint
from jaxvae.checkpoints._formats import parse_json, read_json
from jaxvae.checkpoints._parametrizations import folded
from jaxvae.checkpoints._select import check_halves, check_variant, select_vae
from jaxvae.checkpoints._sources import OpenedCheckpoint, locate
from jaxvae.checkpoints._tensors import Contents, Tensors
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields
from jaxvae.families.common.family import Family
from jaxvae.runtime.config import LOOK_ALIKES

CONFIG_KEY = "jaxvae_config"
"""The key in its metadata under which a single file that jaxvae wrote keeps the model's whole config."""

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
    """Reads a checkpoint's headers, given the arguments of `load` that say where and what the weights are."""
    if family is not None:
        named_family(family)  # A misspelt one is refused before anything is downloaded.
    overrides = _overrides(config)
    return interpret(locate(source, any_model=False, **location), family=family, overrides=overrides, prefix=prefix)


def interpret(
    opened: OpenedCheckpoint, *, family: str | None = None, overrides: Fields | None = None, prefix: str | None = None
) -> Checkpoint:
    """Picks out the VAE's tensors, renames them, and works out the config."""
    contents, where, stated, overrides = opened.contents, opened.where, opened.config, overrides or {}
    if "_class_name" in overrides:  # The caller's is a whole config.
        stated, overrides = dict(overrides), {}
    is_binding = "_class_name" in stated and not (family and stated.get(LOOK_ALIKES))
    if "_class_name" not in stated:
        stated = _recorded_config(contents, where) | stated
    selected = select_vae(contents.tensors, where, prefix)
    filename = opened.files[0].name if opened.files else os.path.basename(where)
    with naming_checkpoint(where):
        found = _info(selected, contents, filename)
        chosen = resolve_family(found, stated, family, where, is_binding=is_binding)
        if "_class_name" not in stated:
            stated = _fields_in_tensors(selected, chosen) | stated
            if family is None and (others := look_alikes(found, chosen)):
                stated[LOOK_ALIKES] = others
        vae = with_saved_names(selected, contents, chosen, where)
        vae = folded(vae, output_axis=lambda name: 0, kept=lambda name: False).tensors
        info = _info(vae, contents, filename)
        config = resolve_config(info, chosen, stated=stated, overrides=overrides, name=family, where=where)
        _check_not_ignored(overrides, chosen, config)
        vae = with_saved_rows(vae, chosen, config).tensors
    return Checkpoint(config, vae, where)


def with_saved_names(vae: Tensors, contents: Contents, family: Family, where: str) -> Tensors:
    """Gives the tensors that were selected from `contents` the names that their family saves them under."""
    check_variant(vae, family, where)
    table = family.rename(_info(vae, contents))
    skipped = family.unused | family.config_tensors
    vae = renamed(vae, lambda name: None if name in skipped else table(name)).tensors
    if not family.halves_load_alone:
        check_halves(vae, where)
    return vae


def _info(vae: Tensors, contents: Contents, filename: str = "") -> CheckpointInfo:
    shapes, file_shapes = ({name: tensor.shape for name, tensor in each.items()} for each in (vae, contents.tensors))
    return CheckpointInfo(shapes, file_shapes, contents.metadata, filename)


def _recorded_config(contents: Contents, where: str) -> dict[str, Any]:
    """Returns the config that `convert` left in a single file's metadata, if there is one."""
    if CONFIG_KEY not in contents.metadata:
        return {}
    config = parse_json(contents.metadata[CONFIG_KEY], f"The config in the metadata of {where}")
    check_class(config, f"The metadata of {where}")
    return config


def _fields_in_tensors(tensors: Tensors, family: Family) -> dict[str, Any]:
    """Reads the config fields that a file keeps as tensors. A rounded copy of published values gives way to those."""
    fields = {}
    for name in sorted(family.config_tensors & tensors.keys()):
        values = np.asarray(tensors[name]).ravel()
        published = family.scaling.fields.get(name, ()) if family.scaling else ()
        is_published = np.array_equal(values, np.asarray(published, np.float32).astype(values.dtype))
        fields[name] = list(published) if is_published else values.astype(np.float64).tolist()
    return fields


def _check_not_ignored(overrides: Mapping[str, Any], family: Family, config: Mapping[str, Any]) -> None:
    for field, value in overrides.items():
        if value is not None and field in (*family.ignored, *family.unread_scaling(config)):
            raise CheckpointError(f"config= sets {field}, which has no effect on this {family.name}. Leave it out.")


def _overrides(config: ConfigOption) -> Fields:
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(os.path.expanduser(config)))
    if config is not None and not isinstance(config, Mapping):
        raise CheckpointError(f"config must be a mapping of fields or the path of a config.json, but got {config!r}.")
    check_class(config or {}, "config=")
    return dict(config or {})
