"""Settles a checkpoint's config: what it states, else what its shapes and hints give, then what the caller says."""

from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._hints import AUTHORS_CLASSES, from_authors_config, from_ltx_metadata, image_release
from jaxvae.checkpoints._infer import infer_config, likeliest_family
from jaxvae.checkpoints._published import CLASS_NAMES, PUBLISHED, RELEASES
from jaxvae.checkpoints._shapes import Config, Unknown
from jaxvae.checkpoints._tensor import Contents, Tensors

_TIES = ({"wan2.1", "qwen-image"}, {"ltx-video", "ltx-2"})  # families whose tensors can look alike
_PADDING_FIELDS = ("encoder_spatial_padding_mode", "decoder_spatial_padding_mode")


def is_vae_config(config: Mapping[str, Any]) -> bool:
    """Whether a config.json describes a VAE that can be loaded."""
    return config.get("_class_name") in (*CLASS_NAMES, *AUTHORS_CLASSES)


def check_class(config: Mapping[str, Any], where: str) -> None:
    """Refuses the config of another kind of model, before its weights are fetched."""
    if "_class_name" in config and not is_vae_config(config):
        raise CheckpointError(
            f"{where} describes a {config['_class_name']}, which is not a supported VAE. "
            f"The supported classes are {', '.join(sorted(CLASS_NAMES))}."
        )


def settle_config(
    contents: Contents,
    vae: Tensors,
    architecture: str,
    *,
    stated: Mapping[str, Any],
    overrides: Mapping[str, Any],
    family: str | None,
    where: str,
) -> Config:
    """Returns the diffusers config to build.

    Args:
        contents: the whole file, for its hints.
        vae: the VAE's tensors, by diffusers' names.
        architecture: the one that those tensors have.
        stated: the checkpoint's config.json, or nothing.
        overrides: the caller's fields. With a `_class_name` they are a whole config, and replace the stated one.
        family: the caller's `family=`.
        where: names the checkpoint in errors.
    """
    if "_class_name" in overrides:
        stated, overrides = overrides, {}
    if stated.get("_class_name") in CLASS_NAMES:
        config = dict(stated)
        if family is not None:
            _check_agreement(config, family, likeliest_family(vae, architecture), where)
    else:
        config, family = _inferred(contents, vae, architecture, family, where)
        config |= from_authors_config(stated) if "_class_name" in stated else stated
    if family is not None:
        config = _with_scaling(config, family, where)
    config |= overrides

    for name, value in config.items():
        if isinstance(value, Unknown):
            raise CheckpointError(
                f"{where} has no config, and its {name} cannot be inferred: {value.reason}. "
                f"Pass config={{{name!r}: ...}}, or the path of its config.json."
            )
    return config


def _inferred(
    contents: Contents, vae: Tensors, architecture: str, family: str | None, where: str
) -> tuple[Config, str]:
    """The config that shapes and hints give, and the most exact name of the model."""
    found = likeliest_family(vae, architecture)
    hinted = from_ltx_metadata(contents.metadata, where) if architecture == "ltx" else {}
    if any(hinted.get(name, "zeros") != "zeros" for name in _PADDING_FIELDS):
        found = "ltx-2"  # of diffusers' two LTX classes, the one that can pad otherwise
    if family is not None:
        _check_tensors_fit(family, found, where)
    family = family or found
    config = infer_config(vae, RELEASES.get(family, family))

    if family == "ltx-video":  # it always pads with zeros; any other mode stays in, for the model to refuse
        hinted = {name: value for name, value in hinted.items() if not (name in _PADDING_FIELDS and value == "zeros")}
    if family == "autoencoder-kl" and (release := image_release(contents)):
        is_usual = len(config["block_out_channels"]) == 4 and _has_published_latents(config, release)
        family = release if is_usual else family
    return config | hinted, family


def _check_tensors_fit(family: str, found: str, where: str) -> None:
    wanted = RELEASES.get(family, family)
    if wanted != found and {wanted, found} not in _TIES:
        raise CheckpointError(f"family={family!r} was given, but {where} holds a {found} VAE. Leave family= out.")


def _check_agreement(config: Config, family: str, found: str, where: str) -> None:
    _check_tensors_fit(family, found, where)
    if config["_class_name"] != PUBLISHED[family].class_name:
        raise CheckpointError(
            f"family={family!r} was given, but the config of {where} says {config['_class_name']}. Leave family= out."
        )


def _has_published_latents(config: Config, family: str) -> bool:
    channels = PUBLISHED[family].latent_channels
    return config.get("z_dim", config.get("latent_channels", channels)) == channels


def _with_scaling(config: Config, family: str, where: str) -> Config:
    """Fills in the published scaling where the config leaves it open, if the latent space is the published one."""
    scaling = PUBLISHED[family].scaling
    if not _has_published_latents(config, family):
        if family in RELEASES:
            raise CheckpointError(
                f"family={family!r} has {PUBLISHED[family].latent_channels} latent channels, but {where} has "
                f"{config['latent_channels']}. Leave family= out, and give the scaling with config=."
            )
        return config
    if family in RELEASES and config.get("scaling_factor") not in (None, scaling["scaling_factor"]):
        raise CheckpointError(
            f"family={family!r} has the scaling_factor {scaling['scaling_factor']}, but the config of {where} says "
            f"{config['scaling_factor']}. Leave family= out, or change the value with config=."
        )
    missing = {name: value for name, value in scaling.items() if config.get(name) is None}
    return config | {name: list(value) if isinstance(value, tuple) else value for name, value in missing.items()}
