"""Finds the VAE among a file's tensors and tells its family, or says what the file holds instead."""

import re
from collections.abc import Collection, Iterable, Mapping

from jaxvae.checkpoints._conversions import renamed, without_wrappers
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._tensors import FLOAT_DTYPES, INTEGER_DTYPES, Tensors
from jaxvae.families import families
from jaxvae.families.common.checkpoint import CheckpointInfo
from jaxvae.families.common.family import Family, Match

_USUAL_PREFIXES = (".vae.", ".first_stage_model.")
_NOT_FOR_PICTURES = "audio_vae."
_LEFT_FROM_TRAINING = ("loss.", "model_ema.")
_HALVES = ("encoder", "decoder")

# The first pattern that is found in any name decides.
_OTHER_MODELS = {
    r"lora[._]|\.hada_w|\.lokr_": "a LoRA's weights",
    r"diffusion_model\.|(transformer|double|single|joint|input)_blocks\.|time_embed|patch_embed|self_attn\.q\.": (
        "a diffusion model's weights"
    ),
    r"text_model\.|embed_tokens|token_embedding|SelfAttention": "a text encoder's weights",
}
OWN_MODEL_ADVICE = "For a model that you have written in Flax, use jaxvae.checkpoints.load_state_dict."


def select_vae(tensors: Tensors, where: str, prefix: str | None = None) -> Tensors:
    """Keeps only the VAE's tensors, without their prefix and wrappers. `where` names the checkpoint in errors."""
    found = _prefixes(tensors)
    chosen = _choose_prefix(found, tensors.keys(), where, prefix)
    others = tuple(other for other in found if len(other) > len(chosen))

    def inner(name: str) -> str | None:
        rest = without_wrappers(name.removeprefix(chosen))
        is_inside = name.startswith(chosen) and not name.startswith(others)
        return rest if is_inside and not rest.startswith(_LEFT_FROM_TRAINING) else None

    vae = renamed(tensors, inner).tensors
    if quantised := [f"{name} ({tensor.dtype})" for name, tensor in vae.items() if _is_quantised(name, tensor.dtype)]:
        raise CheckpointError(
            f"{where} holds quantised or integer weights: {listing(quantised, 3)}. "
            "Use the VAE's float32, float16 or bfloat16 weights."
        )
    return vae


def holds_only_a_vae(tensors: Tensors) -> bool:
    """Returns whether a file's tensors are those of one VAE, with no other model beside or around it."""
    prefixes = _prefixes(tensors)
    if len(prefixes) != 1 or not all(name.startswith(prefixes[0]) for name in tensors):
        return False
    info = CheckpointInfo({name: tensor.shape for name, tensor in select_vae(tensors, "").items()})
    is_mixed = any(re.search("|".join(_OTHER_MODELS), name) and not name.startswith(_HALVES) for name in info.shapes)
    return not is_mixed and any(family.match(info) for family in families().values())


def plausible_families(info: CheckpointInfo, where: str) -> list[Family]:
    """Returns the families that the tensors may belong to, the likeliest first."""
    matches = {family: family.match(info) for family in families().values()}
    least = Match.CERTAIN if Match.CERTAIN in matches.values() else Match.POSSIBLE
    if found := [family for family, match in matches.items() if match >= least]:
        return sorted(found, key=lambda family: -matches[family])
    check_halves(info.shapes, where)
    raise CheckpointError(
        f"{where} holds an unsupported kind of autoencoder, with tensors {listing(info.shapes, 4)}. {OWN_MODEL_ADVICE}"
    )


def check_variant(names: Collection[str], family: Family, where: str) -> None:
    if what := _first_match(family.unsupported_variants, names):
        raise CheckpointError(f"{where} holds an unsupported variant: {what}.")


def check_halves(names: Collection[str], where: str) -> None:
    missing = [half for half in _HALVES if not any(name.startswith(f"{half}.") for name in names)]
    if len(missing) == 1:
        remedy = "Use a file that has both halves."
        raise CheckpointError(f"{where} holds half a VAE: its {missing[0]} is missing. {remedy}")


def _is_quantised(name: str, dtype: str) -> bool:
    """Returns whether a tensor is quantised. Only a buffer, such as a counter, may hold whole numbers."""
    return dtype not in FLOAT_DTYPES and (dtype not in INTEGER_DTYPES or name.endswith(("weight", "bias")))


def _prefixes(names: Iterable[str]) -> list[str]:
    """Returns what comes before each family's marker tensor, as the file spells it."""
    markers = "|".join(
        f"(?:{marker_tensor})" for marker_tensor in {family.marker_tensor for family in families().values()}
    )
    pattern, found = re.compile(rf"(?:|.*?\.)({markers})"), set()
    for name in names:
        if match := pattern.fullmatch(without_wrappers(name)):
            parts = name.split(".")
            own = [i for i, part in enumerate(parts) if without_wrappers(part) or not part]
            start = own[-len(match[1].split("."))]
            found.add("".join(f"{part}." for part in parts[:start]))
    return sorted(found)


def _choose_prefix(found: list[str], names: Collection[str], where: str, given: str | None) -> str:
    found = [prefix for prefix in found if not prefix.endswith(_NOT_FOR_PICTURES)]
    if not found:
        raise _no_vae(names, where)
    options = listing(map(repr, found))
    if given is not None:
        prefix = given.removesuffix(".") + "." if given else ""
        alike = [each for each in found if without_wrappers(each) == without_wrappers(prefix)]
        if prefix not in found and len(alike) != 1:
            raise CheckpointError(f"{where} has no VAE under prefix={given!r}. Choose from {options}.")
        return prefix if prefix in found else alike[0]
    usual = [prefix for prefix in found if f".{without_wrappers(prefix)}".endswith(_USUAL_PREFIXES)]
    if len(usual or found) > 1:
        raise CheckpointError(f"{where} holds several VAEs, under {options}. Choose one with prefix=.")
    return (usual or found)[0]


def _no_vae(names: Collection[str], where: str) -> CheckpointError:
    if not any(names):
        return CheckpointError(f"{where} holds no named tensors. Give a file that holds a VAE's state_dict().")
    what = _first_match(_OTHER_MODELS, names) or f"tensors such as {listing(names, 3)}"
    return CheckpointError(
        f"{where} holds {what}, and no supported VAE. Give the VAE's own file, which usually has 'vae' in its name, "
        f"or the model's diffusers folder or Hub id. {OWN_MODEL_ADVICE}"
    )


def _first_match(table: Mapping[str, str], names: Collection[str]) -> str | None:
    return next((value for pattern, value in table.items() if any(map(re.compile(pattern).search, names))), None)
