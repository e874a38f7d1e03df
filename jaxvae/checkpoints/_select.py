"""Finds the VAE among a file's tensors and tells its architecture, or says what the file holds instead."""

import re
from collections.abc import Collection, Mapping

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._tensor import FLOAT_DTYPES, LazyTensor, Tensors

# The first or last convolution of a VAE in any layout. Whatever comes before it is a wrapper or a prefix.
_LANDMARK = re.compile(r"(|.*\.)(?:en|de)coder\.(?:conv_in|conv_out|head\.2)(?:\.conv)?\.weight")
_USUAL_PREFIXES = (".vae.", ".first_stage_model.")

# Left over from training. LTX's statistics are listed whole, as one of them ends with the name of a needed one.
_UNUSED_GROUPS = ("loss.", "model_ema.")
_UNUSED_NAMES = frozenset(
    f"per_channel_statistics.{name}" for name in ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")
)

# In each table, the first pattern that is found in any name decides.
_OTHER_MODELS = {
    r"lora[._]|\.hada_w|\.lokr_": "a LoRA's weights",
    r"diffusion_model\.|(transformer|double|single|joint|input)_blocks\.|time_embed|patch_embed|self_attn\.q\.": (
        "a diffusion model's weights"
    ),
    r"text_model\.|embed_tokens|token_embedding|SelfAttention": "a text encoder's weights",
    r"^(taesd_)?(en|de)coder\.(layers\.)?\d+\.": "a tiny preview autoencoder (TAESD or TAEHV), which is not supported",
}
_UNSUPPORTED_VAES = {
    r"time_stack|temporal_res_block": "Stable Video Diffusion's temporal VAE",
    r"^bn\.running_mean": "FLUX.2's VAE",
    r"^quantize\.": "a vector-quantised autoencoder",
    r"per_channel_scale": "the VAE of LTX-Video 0.9.1, whose decoder adds noise",
    r"^encoder\.down_blocks\.\d+\.conv1\.conv\.": (
        "the VAE of LTX-Video 0.9.0 with the authors' names (its diffusers folder does load)"
    ),
}
_ARCHITECTURES = {
    r"\.to_qkv\.|^decoder\.middle\.": "wan",
    r"\.conv_y\.": "cogvideox",
    r"\.norm1\.gamma": "hunyuan-video-1.5",
    r"^decoder\.(conv_)?norm_out\.(weight|bias)|\.norm1\.weight": "group-norm",
    r"^decoder\.(up_blocks\.\d+\.res_blocks|mid_block\.resnets)\.\d+\.conv1\.conv\.": "ltx",
}


def select_vae(tensors: Tensors, where: str, prefix: str | None = None) -> dict[str, LazyTensor]:
    """Keeps only the VAE's tensors, without their prefix. `where` names the checkpoint in errors."""
    prefix = _choose_prefix(tensors.keys(), where, prefix)
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    vae = {name: t for name, t in inside.items() if name not in _UNUSED_NAMES and not name.startswith(_UNUSED_GROUPS)}
    for half in ("encoder", "decoder"):
        if not any(name.startswith(f"{half}.") for name in vae):
            raise CheckpointError(f"{where} holds half a VAE: its {half} is missing. Use a file that has both halves.")
    if what := _first_match(_UNSUPPORTED_VAES, vae):
        raise CheckpointError(f"{where} holds an unsupported variant: {what}.")
    if quantised := [f"{name} ({tensor.dtype})" for name, tensor in vae.items() if tensor.dtype not in FLOAT_DTYPES]:
        raise CheckpointError(
            f"{where} holds quantised or integer weights: {listing(quantised, 3)}. "
            "Use the VAE's float32, float16 or bfloat16 file."
        )
    return vae


def architecture_of(vae: Collection[str], where: str) -> str:
    """Tells the architecture from tensor names in any layout. Families that share one are told apart later."""
    architecture = _first_match(_ARCHITECTURES, vae)
    if architecture == "group-norm":  # causal convolutions wrap a plain one, which adds a part to their names
        return "hunyuan-video" if any(".conv1.conv." in name for name in vae) else "autoencoder-kl"
    if architecture is None:
        raise CheckpointError(f"{where} holds an unsupported kind of autoencoder, with tensors {listing(vae, 4)}.")
    return architecture


def _choose_prefix(names: Collection[str], where: str, given: str | None) -> str:
    found = sorted({match[1] for match in map(_LANDMARK.fullmatch, names) if match})
    found = [prefix for prefix in found if not prefix.endswith("audio_vae.")]
    if not found:
        raise _no_vae(names, where)
    options = listing(map(repr, found))
    if given is not None:
        prefix = given.removesuffix(".") + "." if given else ""
        if prefix not in found:
            raise CheckpointError(f"{where} has no VAE under prefix={given!r}. Choose from {options}.")
        return prefix
    usual = [prefix for prefix in found if f".{prefix}".endswith(_USUAL_PREFIXES)]
    if len(usual or found) > 1:
        raise CheckpointError(f"{where} holds several VAEs, under {options}. Choose one with prefix=.")
    return (usual or found)[0]


def _no_vae(names: Collection[str], where: str) -> CheckpointError:
    if not names:
        return CheckpointError(f"{where} holds no named tensors. Give a file that holds a VAE's state_dict().")
    what = _first_match(_OTHER_MODELS, names) or f"tensors such as {listing(names, 3)}"
    return CheckpointError(
        f"{where} holds {what}, and no supported VAE. Give the VAE's own file, which usually has 'vae' in its name, "
        "or the model's diffusers folder or Hub id."
    )


def _first_match(table: Mapping[str, str], names: Collection[str]) -> str | None:
    return next((value for pattern, value in table.items() if any(map(re.compile(pattern).search, names))), None)
