"""AutoencoderKL: the image VAE of Stable Diffusion 1.5, SDXL, Stable Diffusion 3 and FLUX.1."""

from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.families import _ladder
from jaxvae.families._base import ConfiguredVAE
from jaxvae.families._blocks import Blocks
from jaxvae.models.config import Config
from jaxvae.nn import Attention, Chain, Conv, GroupNorm, Step


class AutoencoderKL(ConfiguredVAE):
    _class_name = "AutoencoderKL"
    _defaults = MappingProxyType(
        {
            "in_channels": 3,
            "out_channels": 3,
            "down_block_types": ("DownEncoderBlock2D",),
            "up_block_types": ("UpDecoderBlock2D",),
            "block_out_channels": (64,),
            "layers_per_block": 1,
            "latent_channels": 4,
            "norm_num_groups": 32,
            "sample_size": 32,
            "scaling_factor": 0.18215,
            "shift_factor": None,
            "latents_mean": None,
            "latents_std": None,
            "force_upcast": True,
            "use_quant_conv": True,
            "use_post_quant_conv": True,
            "mid_block_add_attention": True,
        }
    )
    _fixed = MappingProxyType({"act_fn": "silu"})

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        _ladder.check(config, "DownEncoderBlock2D", "UpDecoderBlock2D")
        self.family, self.is_video = "autoencoder-kl", False
        self.space_ratio = 2 ** (len(config.block_out_channels) - 1)
        self.latent_channels, self.pixel_channels = config.latent_channels, config.in_channels
        groups, deepest = config.norm_num_groups, config.block_out_channels[-1]
        blocks = Blocks(
            conv=lambda before, width, size: Conv(before, width, (size, size), rngs=rngs),
            norm=lambda width: GroupNorm(width, groups, silu=True),
        )

        def attention() -> Attention | None:
            if not config.mid_block_add_attention:
                return None
            return Attention(deepest, GroupNorm(deepest, groups), fused_qkv=False, rngs=rngs)

        def downsampler(stage: int, width: int) -> Chain:
            return Chain(conv=Conv(width, width, (3, 3), 2, padding=((0, 1), (0, 1)), rngs=rngs))

        def upsampler(stage: int, width: int) -> Chain:
            return Chain(conv=Conv(width, width, (3, 3), upsample=True, rngs=rngs))

        self.encoder = _ladder.encoder(config, blocks, downsampler, attention(), quant=config.use_quant_conv)
        self.decoder = _ladder.decoder(config, blocks, upsampler, attention(), quant=config.use_post_quant_conv)

    def _statistics(self) -> tuple[Any, Any]:
        config = self.config
        if None in (config.latents_mean, config.latents_std, config.scaling_factor):
            return config.shift_factor or 0, config.scaling_factor
        return config.latents_mean, config.scaling_factor / np.array(config.latents_std)

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        # `force_upcast` marks weights whose activations pass float16's range. bfloat16 has the range of float32.
        upcast = self.config.force_upcast and x.dtype == jnp.float16
        y, state = super()._advance(direction, x.astype(jnp.float32) if upcast else x, state, step)
        return y.astype(x.dtype), state
