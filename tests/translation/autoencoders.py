"""Tiny versions of the autoencoders in diffusers that have no family."""

import diffusers
import torch

_TWO_STAGES = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
CONFIGS = {
    "VQModel": dict(block_out_channels=[32, 32], num_vq_embeddings=32, norm_type="spatial", **_TWO_STAGES),
    "AsymmetricAutoencoderKL": dict(
        down_block_out_channels=[8, 16], up_block_out_channels=[8, 16], norm_num_groups=4, **_TWO_STAGES
    ),
    "AutoencoderKLMochi": dict(
        encoder_block_out_channels=[32] * 4, decoder_block_out_channels=[32] * 4, layers_per_block=[1] * 5
    ),
    "AutoencoderKLCosmos": dict(
        latent_channels=4, encoder_block_out_channels=[8] * 4, decode_block_out_channels=[8] * 4, num_layers=1
    ),
    "AutoencoderKLMagvit": dict(latent_channels=4, block_out_channels=[8] * 4, layers_per_block=1, norm_num_groups=4),
    "AutoencoderKLAllegro": dict(block_out_channels=[8] * 4, layers_per_block=1, norm_num_groups=2),
    "AutoencoderVidTok": dict(ch=8, ch_mult=[1, 1, 1, 1], num_res_blocks=1),
    "AutoencoderKLHunyuanImage": dict(
        in_channels=3,
        out_channels=3,
        latent_channels=4,
        block_out_channels=[32, 64, 64],
        layers_per_block=1,
        spatial_compression_ratio=4,
        sample_size=64,
        scaling_factor=0.75,
    ),
    "AutoencoderKLHunyuanImageRefiner": dict(
        latent_channels=4,
        block_out_channels=[8, 16, 16],
        layers_per_block=1,
        spatial_compression_ratio=4,
        temporal_compression_ratio=4,
    ),
    "AutoencoderKLKVAE": dict(channels=32, num_enc_blocks=1, num_dec_blocks=1, z_channels=4, ch_mult=(1, 2)),
    "AutoencoderKLKVAEVideo": dict(ch=32, ch_mult=(1, 1, 1), num_res_blocks=1, z_channels=4),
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
                x += (
                    0.2 * noise.abs()
                    if "running_var" in name
                    else 0.2 * noise / x[:1].numel() ** 0.5
                    if x.ndim
                    else 0.2
                )
    return module.eval()


def tiny(name):
    torch.manual_seed(0)
    return randomised(getattr(diffusers, name)(**CONFIGS[name]))
