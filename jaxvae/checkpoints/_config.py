"""Settles a checkpoint's family and config: what it states, else what its tensors show, then what the caller says."""

from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints._select import OWN_MODEL, plausible_families
from jaxvae.checkpoints.errors import CheckpointError
from jaxvae.families import by_class, families, record_for
from jaxvae.families.common.evidence import Evidence, Fields, Unknown
from jaxvae.families.common.record import Family


def is_vae_config(config: Mapping[str, Any]) -> bool:
    """Whether a config.json describes a VAE that can be loaded."""
    return any(
        config.get("_class_name") in (family.class_name, *family.authors_configs) for family in families().values()
    )


def check_class(config: Mapping[str, Any], where: str) -> None:
    """Refuses the config of another kind of model, before its weights are fetched."""
    if "_class_name" in config and not is_vae_config(config):
        raise CheckpointError(
            f"{where} describes a {config['_class_name']}, which is not a supported VAE. "
            f"The supported classes are {', '.join(sorted(by_class()))}. {OWN_MODEL}"
        )


def named_family(name: str) -> Family:
    """The record that `family=` means, by its own name or that of a release."""
    records = {each: family for family in families().values() for each in (family.name, *family.releases)}
    if name not in records:
        raise CheckpointError(f"family={name!r} is not known. Choose from {', '.join(records)}.")
    return records[name]


def settle_family(evidence: Evidence, stated: Mapping[str, Any], name: str | None, where: str) -> Family:
    """Takes the word of a `stated` config, or else the caller's `family=`, or else the tensors'."""
    class_name = stated.get("_class_name")
    by_authors = [family for family in families().values() if class_name in family.authors_configs]
    said = None if class_name is None else by_authors[0] if by_authors else record_for(stated)
    if name is None:
        return said or plausible_families(evidence, where)[0]
    family, plausible = named_family(name), plausible_families(evidence, where)
    if family not in plausible:
        raise CheckpointError(
            f"family={name!r} was given, but {where} holds a {plausible[0].name} VAE. Leave family= out."
        )
    if said not in (None, family):
        raise CheckpointError(
            f"family={name!r} was given, but the config of {where} says {class_name}. Leave family= out."
        )
    return family


def settle_config(
    evidence: Evidence,
    family: Family,
    *,
    stated: Mapping[str, Any],
    overrides: Mapping[str, Any],
    name: str | None,
    where: str,
) -> Fields:
    """Returns the config to build.

    Args:
        evidence: The VAE's tensors, by their saved names.
        family: The one that they belong to.
        stated: The checkpoint's config.json, or nothing.
        overrides: The caller's fields.
        name: The caller's `family=`.
        where: Names the checkpoint in errors.
    """
    if stated.get("_class_name") == family.class_name:
        config = dict(stated)
    else:
        config = {"_class_name": family.class_name, **family.infer(evidence)}
        if name in (None, family.name):
            release = family.release(evidence, config)
            name = release if release and family.releases[release].applies_to(config) else family.name
        config |= family.authors_configs[stated["_class_name"]](stated) if "_class_name" in stated else stated
    if name is not None:
        config = _with_scaling(config, family, name, overrides, where)
    config |= overrides

    for field, value in config.items():
        if isinstance(value, Unknown):
            raise CheckpointError(
                f"{where} has no config, and its {field} cannot be inferred: {value.reason}. "
                f"Pass config={{{field!r}: ...}}, or the path of its config.json."
            )
    return config


def _with_scaling(config: Fields, family: Family, name: str, overrides: Mapping[str, Any], where: str) -> Fields:
    """Fills in the published scaling where the config leaves it open, if the latent space is the published one."""
    scaling, is_release = family.releases.get(name, family.scaling), name in family.releases
    if scaling is None or not (is_release or scaling.applies_to(config)):
        return config
    if not scaling.applies_to(config):
        raise CheckpointError(
            f"family={name!r} has {scaling.latent_channels} latent channels, but {where} has "
            f"{config[scaling.width_field]}. Leave family= out, and give the scaling with config=."
        )
    published = {field: list(value) if isinstance(value, tuple) else value for field, value in scaling.fields.items()}
    for field, value in published.items():
        if is_release and field not in overrides and config.get(field) not in (None, value):
            raise CheckpointError(
                f"family={name!r} has the {field} {value}, but the config of {where} says {config[field]}. "
                "Leave family= out, or change the value with config=."
            )
    return config | {field: value for field, value in published.items() if config.get(field) is None}
