"""Works out a checkpoint's family and config from what it states, what its tensors show, and what the caller says."""

import re
from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints._errors import CheckpointError, NoFamily
from jaxvae.checkpoints._select import OWN_MODEL_ADVICE, plausible_families
from jaxvae.families import by_class, families, family_for
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, Unknown
from jaxvae.families.common.family import Family, Match
from jaxvae.runtime.config import LOOK_ALIKES


def is_vae_config(config: Mapping[str, Any]) -> bool:
    """Returns whether a config.json describes a VAE that can be loaded."""
    return any(
        config.get("_class_name") in (family.class_name, *family.authors_configs) for family in families().values()
    )


def names_an_autoencoder(class_name: object) -> bool:
    """Returns whether a config's `_class_name` reads like that of an autoencoder, with or without a family."""
    return isinstance(class_name, str) and bool(
        re.fullmatch(r"\w*(Auto[eE]ncoder|VQModel|VAE)\w*", class_name, re.ASCII)
    )


def check_class(config: Mapping[str, Any], where: str) -> None:
    """Refuses the config of another kind of model, before its weights are fetched."""
    if "_class_name" in config and not is_vae_config(config):
        raise NoFamily(
            f"{where} describes a {config['_class_name']}, which is not a supported VAE. "
            f"The supported classes are {', '.join(sorted(by_class()))}. {OWN_MODEL_ADVICE}",
            config["_class_name"],
        )


def named_family(name: str) -> Family:
    """Returns the family that `family=` means, by its own name or that of a release."""
    known = {each: family for family in families().values() for each in (family.name, *family.releases)}
    if name not in known:
        raise CheckpointError(f"family={name!r} is not known. Choose from {', '.join(known)}.")
    return known[name]


def resolve_family(
    info: CheckpointInfo, stated: Mapping[str, Any], name: str | None, where: str, *, is_binding: bool
) -> Family:
    """Returns the family that the `stated` config, the caller's `family=` or the tensors point to.

    A config `is_binding` unless `convert` left it in the file, or its own family was a guess. The caller
    may overrule any other, and is asked if the file's name contradicts it.
    """
    class_name = stated.get("_class_name")
    by_authors = [family for family in families().values() if class_name in family.authors_configs]
    claimed = None if class_name is None else by_authors[0] if by_authors else family_for(stated)
    if name is None:
        return claimed if claimed and is_binding else _detected_family(info, claimed, where)
    family, plausible = named_family(name), plausible_families(info, where)
    if family not in plausible:
        conflict = f"{where} holds a {plausible[0].name} VAE"
    elif is_binding and claimed not in (None, family):
        conflict = f"the config of {where} says {class_name}"
    else:
        return family
    raise CheckpointError(f"family={name!r} was given, but {conflict}. Leave family= out.")


def _detected_family(info: CheckpointInfo, claimed: Family | None, where: str) -> Family:
    plausible = plausible_families(info, where)
    best = plausible[0].match(info)
    if claimed is None and best == Match.POSSIBLE:
        names = [each for family in plausible for each in (family.name, *_releases_for(family, info))]
        raise CheckpointError(
            f"{where} does not say which model it holds, and its tensors fit models that give different results. "
            f"Choose with {' or '.join(f'family={each!r}' for each in names)}."
        )
    if claimed is not None and claimed.match(info) < best == Match.HINTED:
        raise CheckpointError(
            f"The metadata of {where} says that it holds a {claimed.name} VAE, but its name says {plausible[0].name}. "
            f"Choose with family={claimed.name!r} or family={plausible[0].name!r}."
        )
    return claimed or plausible[0]


def _releases_for(family: Family, info: CheckpointInfo) -> list[str]:
    return [name for name, scaling in family.releases.items() if scaling.applies_to(family.infer(info))]


def look_alikes(info: CheckpointInfo, family: Family) -> list[str]:
    """Returns the names of the other families that a file fits as well as it fits `family`."""
    match = family.match(info)
    return [other.name for other in families().values() if other is not family and other.match(info) == match]


def resolve_config(
    info: CheckpointInfo,
    family: Family,
    *,
    stated: Mapping[str, Any],
    overrides: Mapping[str, Any],
    name: str | None,
    where: str,
) -> Fields:
    """Returns the config to build.

    Args:
        info: The VAE's tensors, by their saved names.
        family: The family that they belong to.
        stated: The checkpoint's config.json, or nothing.
        overrides: The caller's fields.
        name: The caller's `family=`.
        where: Names the checkpoint in errors.
    """
    class_name = stated.get("_class_name")
    if class_name == family.class_name:
        config = {field: value for field, value in stated.items() if name is None or field != LOOK_ALIKES}
    else:
        config = {"_class_name": family.class_name, **family.infer(info)}
        release = family.release(info, config) if name in (None, family.name) else None
        if release and release in family.releases and family.releases[release].applies_to(config):
            name = release
        elif name is None and family.scaling and family.scaling.fits_encoder(config):
            name = family.name
        if class_name is None:
            config |= stated
        elif class_name in family.authors_configs:
            config |= family.authors_configs[class_name](stated)
        else:  # The caller chose a look-alike, which keeps the scaling that the file known.
            config |= {field: stated.get(field) for field, value in config.items() if value is None}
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
    tiles = {field: value for field, value in scaling.tiles.items() if not config.get(field)}
    return config | tiles | {field: value for field, value in published.items() if config.get(field) is None}
