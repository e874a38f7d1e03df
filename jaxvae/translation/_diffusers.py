"""Says how to call those of diffusers' autoencoders whose `encode` and `decode` do not simply take and give a clip.

Some of their layers loop over frames, or cut large inputs into pieces to save memory, which would fix an export's
sizes. Here each has a form without the loop. Only the export sees that form: the translation is compared with the
original.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxvae.checkpoints import TorchModule, TorchTensor, is_from_diffusers
from jaxvae.translation._export import Forward


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to run one class."""

    encode: Forward = lambda module, x: module.encode(x)
    decode: Forward = lambda module, z: module.decode(z)
    whole_encode: Forward | None = None
    whole_decode: Forward | None = None
    """What to export in place of a method that loops over the clip."""
    forwards: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """What to export in place of the `forward` of each class of this name."""

    def exported(self, direction: str) -> Forward:
        forward = getattr(self, f"whole_{direction}") or getattr(self, direction)

        def run(module: TorchModule, x: TorchTensor) -> Any:
            for layer in module.modules():
                if replacement := self.forwards.get(type(layer).__name__):
                    layer.forward = functools.partial(replacement, layer)
            return forward(module, x)

        return run


def _pad(x: TorchTensor, padding: tuple[int, ...]) -> TorchTensor:
    import torch

    return torch.nn.functional.pad(x, padding, mode="replicate")


def _by_frame(layer: Callable[[TorchTensor], TorchTensor], x: TorchTensor) -> TorchTensor:
    return layer(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (x.shape[0], -1)).transpose(1, 2)


def _whole_conv(conv: TorchModule, x: TorchTensor, write_to: object = None) -> TorchTensor:
    return conv._conv_forward(x, conv.weight, conv.bias)


def _magvit_conv(conv: TorchModule, x: TorchTensor) -> TorchTensor:
    return _whole_conv(conv, _pad(x, (0, 0, 0, 0, conv.temporal_padding, 0)))


def _magvit_upsampler(layer: TorchModule, x: TorchTensor) -> TorchTensor:
    x = layer.conv(x.repeat_interleave(2, 3).repeat_interleave(2, 4))
    return x.repeat_interleave(2, 2)[:, :, 1:] if layer.temporal_upsample else x


def _kvae_conv(layer: TorchModule, x: TorchTensor, cache: Any) -> TorchTensor:
    return layer.conv(_pad(x, (layer.height_pad,) * 2 + (layer.width_pad,) * 2 + (layer.time_pad, 0)))


def _vidtok_encode(module: TorchModule, x: TorchTensor) -> Any:
    """Pads in front as the model's `forward` does, since `decode` drops as many frames."""
    return module.encode(_pad(x, (0, 0, 0, 0, module.temporal_compression_ratio - 1, 0)) if module.is_causal else x)


def _svd_decode(module: TorchModule, z: TorchTensor) -> TorchTensor:
    return _by_frame(lambda frames: module.decode(frames, num_frames=z.shape[2]).sample, z)


_RECIPES: Mapping[str, Callable[[TorchModule], Recipe]] = {
    # Its methods run only in tiles. This is what they do to each.
    "AutoencoderKLAllegro": lambda module: Recipe(
        encode=lambda module, x: _by_frame(module.quant_conv, module.encoder(x)),
        decode=lambda module, z: module.decoder(_by_frame(module.post_quant_conv, z)),
    ),
    # With the other kind of norm, statistics span each group of frames that the loop takes.
    "AutoencoderKLMagvit": lambda module: (
        Recipe(
            whole_encode=lambda module, x: module.quant_conv(module.encoder(x)),
            whole_decode=lambda module, z: module.decoder(module.post_quant_conv(z)),
            forwards={"EasyAnimateCausalConv3d": _magvit_conv, "EasyAnimateUpsampler3D": _magvit_upsampler},
        )
        if module.config.spatial_group_norm
        else Recipe()
    ),
    "AutoencoderKLMochi": lambda module: Recipe(
        forwards={
            "CogVideoXSafeConv3d": _whole_conv,
            "MochiChunkedGroupNorm3D": lambda layer, x: _by_frame(layer.norm_layer, x),
            "MochiDownBlock3D": lambda layer, *a, **k: type(layer).forward(layer, *a, **k, chunk_size=sys.maxsize),
        }
    ),
    "AutoencoderKLKVAEVideo": lambda module: Recipe(
        forwards={
            "KVAECachedCausalConv3d": _kvae_conv,
            "KVAESafeConv3d": _whole_conv,
        }
    ),
    "AutoencoderKLTemporalDecoder": lambda module: Recipe(
        encode=lambda module, x: _by_frame(lambda frames: module.quant_conv(module.encoder(frames)), x),
        decode=_svd_decode,
    ),
    "AutoencoderVidTok": lambda module: Recipe(encode=_vidtok_encode),
}


def diffusers_class(module: TorchModule) -> str | None:
    """Returns the name of the module's class, if that is one of diffusers' own."""
    cls = type(module)
    return cls.__name__ if is_from_diffusers(cls) else None


def recipe_for(module: TorchModule) -> Recipe | None:
    make = _RECIPES.get(diffusers_class(module) or "")
    return make(module) if make else None
