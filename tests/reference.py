"""diffusers models with random weights, and the comparison that "exact" means. Arrays here are channels-last."""

import dataclasses
import functools
import itertools
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxvae

CONFIGS = Path(__file__).parent / "data" / "configs"


def _statistics(channels):
    return {
        "latents_mean": np.linspace(-1, 1, channels).tolist(),
        "latents_std": np.linspace(0.5, 3, channels).tolist(),
    }


_TINY_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, **_statistics(4)}
_TINY_WAN["temperal_downsample"] = [True, True]

# Ratios of 4 x 8 x 8. The decoder gives its first frame when it has seen 8 latent frames.
_TINY_LTX = {
    "latent_channels": 4,
    "patch_size": 2,
    "layers_per_block": [1, 1, 1, 1],
    "spatio_temporal_scaling": [True] * 3,
    "downsample_type": ["spatial", "temporal", "spatiotemporal"],
    "decoder_block_out_channels": [16, 32],
    "decoder_layers_per_block": [1, 1, 1],
    "decoder_spatio_temporal_scaling": [True] * 2,
    "decoder_inject_noise": [False] * 3,
    "upsample_factor": [2] * 2,
    "upsample_residual": [True] * 2,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}


def _ladder(down_block, up_block, widths):
    blocks = {"down_block_types": [down_block] * len(widths), "up_block_types": [up_block] * len(widths)}
    return {**blocks, "block_out_channels": widths, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}


def both_halves(**fields):
    return {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in fields.items()}


# What shrinks each published config. Compiling dominates, so these have few layers: Wan's space ratio is 4 here.
TINY = {
    "wan2.1": _TINY_WAN,
    "wan2.2": {**_TINY_WAN, "decoder_base_dim": 6, "dim_mult": [1, 4, 4], "temperal_downsample": [False, True]},
    "qwen-image": {**_TINY_WAN, "temperal_downsample": [False, True]},
    "flux.1": _ladder("DownEncoderBlock2D", "UpDecoderBlock2D", [4, 8]),
    "sdxl": _ladder("DownEncoderBlock2D", "UpDecoderBlock2D", [4, 8]),
    "cogvideox": _ladder("CogVideoXDownBlock3D", "CogVideoXUpBlock3D", [4, 8, 8]),
    "hunyuan-video": {
        **_ladder("HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D", [4, 8, 8]),
        "spatial_compression_ratio": 4,
    },
    "hunyuan-video-1.5": {
        "block_out_channels": [4, 8, 16],
        "latent_channels": 4,
        "layers_per_block": 1,
        "spatial_compression_ratio": 4,
        "temporal_compression_ratio": 2,
    },
    "ltx-video": {
        **_TINY_LTX,
        "block_out_channels": [4, 8, 16, 32],
        "down_block_types": ["LTXVideo095DownBlock3D"] * 3,
    },
    "taesd": {
        **dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (8, 8, 8)),
        "block_out_channels": [8, 8, 8],
        "num_encoder_blocks": [1, 1, 2],
        "num_decoder_blocks": [2, 1, 1],
    },
    "flux.2": {**_ladder("DownEncoderBlock2D", "UpDecoderBlock2D", [4, 8]), "decoder_block_out_channels": [2, 6]},
    "qwen-image-2.1": {
        **_TINY_WAN,
        "decoder_base_dim": 6,
        "dim_mult": [1, 2, 2],
        "temperal_downsample": [False, True],
        "scale_factor_spatial": 4,
    },
    "ltx-2": {**_TINY_LTX, "block_out_channels": [8, 16, 32], "down_block_types": ["LTX2VideoDownBlock3D"] * 3},
    "dc-ae": {
        "latent_channels": 4,
        "attention_head_dim": 8,
        **both_halves(
            block_out_channels=[8, 16],
            block_types=["ResBlock", "EfficientViTBlock"],
            layers_per_block=[1, 1],
            qkv_multiscales=[[], [5]],
        ),
    },
    "minimax-h3": {
        "latent_channels": 4,
        "block_out_channels": [4, 8],
        "layers_per_block": 1,
        "spatial_downsample_factors": [2, 2],
        "temporal_downsample_factors": [2, 2],
        "norm_num_groups": 2,
        "decoder_num_layers": 2,
        "decoder_num_attention_heads": 2,
        "decoder_attention_head_dim": 16,
        **_statistics(4),
    },
}


def config(name, published=False):
    return json.loads((CONFIGS / f"{name}.json").read_text()) | ({} if published else TINY[name])


def torch_model(config, seed=0, device="cpu"):
    """Every gain, bias and statistic is random, since fresh ones are 1 and 0 and would hide mistakes."""
    diffusers, torch = pytest.importorskip("diffusers"), pytest.importorskip("torch")
    with torch.device("meta"):
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    model = model.to_empty(device=device).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.zero_()
            continue
        tensor.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
        if name.endswith("weight") and tensor.ndim > 1:
            # A small last layer keeps the output clear of the clamp.
            tensor *= tensor[0].numel() ** -0.5 * (0.3 if name.startswith("decoder.conv_out") else 1)
        else:
            tensor.mul_(0.2).add_(0 if name.endswith(("bias", "mean", "table")) else 1)
            tensor *= 1000 if name.endswith("timestep_scale_multiplier") else 1
    if hasattr(model.decoder, "rope"):  # Its frequencies are no part of the state.
        rope = model.decoder.rope
        model.decoder.rope = type(rope)(6 * len(rope.inv_freq), config["decoder_rope_theta"]).to(device)
    model.use_framewise_encoding = model.use_framewise_decoding = False
    return model


def cast(model, dtype):
    """In place, to the dtypes that `from_pretrained(torch_dtype=dtype)` gives: some classes keep parts in float32."""
    kept = set(model._keep_in_fp32_modules or ())
    if not kept:
        return model.to(dtype)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if kept & set(name.split(".")) else parameter.data.to(dtype)
    return model


@functools.cache
def tiny(name):
    """(diffusers model, jaxvae model), shared by all tests: do not modify them."""
    model = torch_model(config(name))
    return model, jaxvae.from_torch(model)


def random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def to_torch(x):
    import torch

    return torch.tensor(np.asarray(x, np.float32)).movedim(-1, 1)


def from_torch(tensor):
    return tensor.detach().movedim(1, -1).float().cpu().numpy()


def _imagenet(model, like):
    """The mean and deviation by which a model's pipeline standardises pixels in [0, 1], or None if it does not."""
    if type(model).__name__ == "AutoencoderKLMiniMaxH3":
        return like.float().new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1, 1)


def their_pixels(model, tensor):
    """What the model takes for pixels in [-1, 1]."""
    statistics = _imagenet(model, tensor)
    return tensor if statistics is None else ((tensor + 1) / 2 - statistics[0]) / statistics[1]


def our_pixels(model, tensor):
    statistics = _imagenet(model, tensor)
    return tensor if statistics is None else 2 * (tensor * statistics[1] + statistics[0]) - 1


def torch_encode(model, x):
    """(mean, logvar)"""
    posterior = model.encode(to_torch(x).to(model.dtype)).latent_dist
    return from_torch(posterior.mean), from_torch(posterior.logvar)


def default_condition(model, tensor):
    """What diffusers' `decode` must be given to match ours with no options."""
    return (tensor.new_zeros(len(tensor)),) if model.config.get("timestep_conditioning") else ()


def torch_decode(model, z, *args):
    return unclamped(from_torch(model.decode(to_torch(z).to(model.dtype), *args).sample))


def unclamped(y):
    assert (np.abs(y) == 1).mean() < 0.05, "the clamp would hide errors"
    return y


def assert_exact(actual, expected, tolerance=1e-4):
    """The largest difference is under `tolerance` of the largest value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def mesh(**sizes):
    """`mesh(height=2, width=4)`, with Explicit axes, on the first devices."""
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices()[: math.prod(sizes.values())])


def stream(step, x, lengths, *, opening=(), closes=True, **options):
    """Each call's frames, or mean, when `x` is fed in chunks of `lengths`. The first call also gets `opening`."""
    state, results, step = None, [], functools.partial(step, **options)
    for i, (start, end) in enumerate(itertools.pairwise(np.cumsum([0, *lengths]))):
        y, state = step(x[:, start:end], state, last=closes and i == len(lengths) - 1, **dict(() if i else opening))
        results.append(np.asarray(y.mean if isinstance(y, jaxvae.models.Posterior) else y))
    return results


@functools.cache
def random_model(name):
    """A tiny model with random weights that needs no PyTorch. All tests share it: do not modify it."""
    generator = np.random.default_rng(0)

    def draw(weight):
        noise = generator.uniform(-1, 1, weight.shape).astype(weight.dtype)
        return jax.device_put(noise / math.sqrt(math.prod(weight.shape[:-1])) if weight.ndim > 1 else 0.3 + 0.2 * noise)

    return jax.tree.map(draw, jaxvae.families.abstract_model(config(name)))


def with_tiles(vae, tiles):
    """A copy of a model for which `tiles=True` means these."""
    copy = jax.tree.map(lambda weight: weight, vae)
    copy._declared = dataclasses.replace(vae.spec, tiles=tiles)
    return copy


def unscaled(vae):
    """The model in plain float16, which takes bfloat16's path through the kernels and rounds less."""
    return jaxvae.VAE(vae.encoder, vae.decoder, spec=dataclasses.replace(vae.spec, is_convolutional=False))


@jax.jit
def in_two_steps(network, x):
    """A causal network on a clip's first frame and then on the rest, which takes no part of the runtime."""
    y, state = network.advance(x[:, :1], None, jaxvae.nn.Step(last=False))
    return jax.numpy.concatenate([y, network.advance(x[:, 1:], state, jaxvae.nn.Step(first=False))[0]], 1)
