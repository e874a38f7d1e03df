"""Tiny versions of the autoencoders in diffusers that have no family."""

import diffusers
import torch

from tests import reference

_TWO_STAGES = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
CONFIGS = {
    "VQModel": dict(block_out_channels=[32, 32], num_vq_embeddings=32, norm_type="spatial", **_TWO_STAGES),
    "AsymmetricAutoencoderKL": dict(
        down_block_out_channels=[8, 16], up_block_out_channels=[8, 16], norm_num_groups=4, **_TWO_STAGES
    ),
    "AutoencoderKLMochi": dict(
        encoder_block_out_channels=[32] * 2,
        decoder_block_out_channels=[32] * 2,
        layers_per_block=[1] * 3,
        temporal_expansions=[3],
        spatial_expansions=[2],
        add_attention_block=[False, True, False],
    ),
    "AutoencoderKLCosmos": dict(
        latent_channels=4,
        encoder_block_out_channels=[8] * 4,
        decode_block_out_channels=[8] * 4,
        num_layers=1,
        patch_size=2,
        spatial_compression_ratio=4,
        temporal_compression_ratio=4,
    ),
    "AutoencoderKLMagvit": dict(
        latent_channels=4,
        block_out_channels=[8] * 2,
        down_block_types=["SpatialTemporalDownBlock3D"] * 2,
        up_block_types=["SpatialTemporalUpBlock3D"] * 2,
        layers_per_block=1,
        norm_num_groups=4,
    ),
    "AutoencoderKLAllegro": dict(
        block_out_channels=[8] * 2,
        down_block_types=["AllegroDownBlock3D"] * 2,
        up_block_types=["AllegroUpBlock3D"] * 2,
        temporal_downsample_blocks=[True, False],
        temporal_upsample_blocks=[True, False],
        layers_per_block=1,
        norm_num_groups=2,
    ),
    "AutoencoderVidTok": dict(ch=8, ch_mult=[1, 1, 1], num_res_blocks=1),
    "AutoencoderKLHunyuanImage": dict(
        in_channels=3,
        out_channels=3,
        latent_channels=4,
        block_out_channels=[32, 64],
        layers_per_block=1,
        spatial_compression_ratio=2,
        sample_size=64,
        scaling_factor=0.75,
    ),
    "AutoencoderKLHunyuanImageRefiner": dict(
        latent_channels=4,
        block_out_channels=[8, 16],
        layers_per_block=1,
        spatial_compression_ratio=2,
        temporal_compression_ratio=2,
    ),
    "AutoencoderKLKVAE": dict(channels=32, num_enc_blocks=1, num_dec_blocks=1, z_channels=4, ch_mult=(1, 2)),
    "AutoencoderKLKVAEVideo": dict(ch=32, ch_mult=(1, 1), num_res_blocks=1, z_channels=4, temporal_compress_times=2),
    "AutoencoderKLTemporalDecoder": dict(
        block_out_channels=[32, 32], down_block_types=["DownEncoderBlock2D"] * 2, layers_per_block=2
    ),
}


def randomised(module, seed=0):
    """Moves every gain, bias and statistic off its usual start, and fills the layers that start as zeros."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, x in module.state_dict().items():
            if x.is_floating_point() and (x.squeeze().ndim < 2 or not x.any()):
                noise = torch.randn(x.shape, generator=generator)
                x += 0.2 * (noise.abs() if "running_var" in name else noise / torch.atleast_1d(x)[0].numel() ** 0.5)
    return module.eval()


def tiny(name):
    torch.manual_seed(0)
    return randomised(getattr(diffusers, name)(**CONFIGS[name]))


def _frames(x):
    return x.transpose(1, 2).flatten(0, 1)


def _clip(frames, batch):
    return frames.unflatten(0, (batch, -1)).transpose(1, 2)


@torch.no_grad()
def torch_encode(module, x):
    """Returns the means and any log-variances, channels-last, as the class's own pipeline gets them."""
    x, name = reference.to_torch(x), type(module).__name__
    if name == "VQModel":
        y = module.encode(x).latents
    elif name == "AutoencoderKLTemporalDecoder":
        y = _clip(module.encode(_frames(x)).latent_dist.parameters, len(x))
    elif name == "AutoencoderKLAllegro":  # Its `encode` insists on tiles of 24 x 320 x 320.
        y = _clip(module.quant_conv(_frames(module.encoder(x))), len(x))
    elif name == "AutoencoderVidTok":  # Its `forward` pads so.
        y = module.encode(torch.cat([x[:, :, :1]] * 3 + [x], 2)).latent_dist.parameters
    else:
        y = module.encode(x).latent_dist.parameters
    return reference.from_torch(y)


@torch.no_grad()
def torch_decode(module, z):
    z, name = reference.to_torch(z), type(module).__name__
    if name == "AutoencoderKLTemporalDecoder":
        y = _clip(module.decode(_frames(z), num_frames=z.shape[2]).sample, len(z))
    elif name == "AutoencoderKLAllegro":
        y = module.decoder(_clip(module.post_quant_conv(_frames(z)), len(z)))
    else:
        y = module.decode(z)
    return reference.from_torch(getattr(y, "sample", y))


def small_vq_model():
    torch.manual_seed(0)
    sizes = dict(block_out_channels=[4], norm_num_groups=2, num_vq_embeddings=16, layers_per_block=0)
    return randomised(diffusers.VQModel(**sizes, mid_block_add_attention=False, scaling_factor=0.3))
