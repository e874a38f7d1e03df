"""HunyuanVideo: causal convolutions and attention, between norms that span the whole clip."""

from types import MappingProxyType
from typing import Any

from flax import nnx

from jaxvae.families import _ladder
from jaxvae.families._base import ConfiguredVAE
from jaxvae.families._blocks import Blocks
from jaxvae.models.config import Config
from jaxvae.nn import Attention, CausalConv, Chain, GroupNorm
from jaxvae.nn.resample import RepeatFrames


class HunyuanVideo(ConfiguredVAE):
    _class_name = "AutoencoderKLHunyuanVideo"
    _defaults = MappingProxyType(
        {
            "in_channels": 3,
            "out_channels": 3,
            "latent_channels": 16,
            "down_block_types": ("HunyuanVideoDownBlock3D",) * 4,
            "up_block_types": ("HunyuanVideoUpBlock3D",) * 4,
            "block_out_channels": (128, 256, 512, 512),
            "layers_per_block": 2,
            "norm_num_groups": 32,
            "scaling_factor": 0.476986,
            "spatial_compression_ratio": 8,
            "mid_block_add_attention": True,
        }
    )
    _fixed = MappingProxyType({"act_fn": "silu", "temporal_compression_ratio": 4})

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        _ladder.check(config, "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D", fewest_stages=3)
        halvings = len(config.block_out_channels) - 1
        self.family, self.time_ratio, self.space_ratio = "hunyuan-video", 4, 2**halvings
        config.require(
            "spatial_compression_ratio",
            config.spatial_compression_ratio == self.space_ratio,
            f"{self.space_ratio}, for these block_out_channels",
        )
        self.latent_channels, self.pixel_channels = config.latent_channels, config.in_channels
        groups, deepest = config.norm_num_groups, config.block_out_channels[-1]
        in_time = [stage >= halvings - 2 for stage in range(halvings)]

        def conv(*shape: Any, **options: Any) -> CausalConv:
            return CausalConv(*shape, padding_mode="replicate", time_padding_mode="replicate", rngs=rngs, **options)

        def attention() -> Attention | None:
            if not config.mid_block_add_attention:
                return None
            return Attention(deepest, GroupNorm(deepest, groups), causal=True, fused_qkv=False, rngs=rngs)

        def downsampler(stage: int, width: int) -> Chain:
            return Chain(conv=conv(width, width, 3, (1 + in_time[stage], 2, 2), padding=1))

        def upsampler(stage: int, width: int) -> Chain:
            return Chain(time=RepeatFrames() if in_time[stage] else None, conv=conv(width, width, upsample=True))

        blocks = Blocks(conv, norm=lambda width: GroupNorm(width, groups, silu=True))
        self.encoder = _ladder.encoder(config, blocks, downsampler, attention(), quant=True)
        self.decoder = _ladder.decoder(config, blocks, upsampler, attention(), quant=True)

    def streaming_refusal(self, direction: str) -> str | None:
        return "its group norms take their statistics over all frames, so early frames depend on late ones"

    def _statistics(self) -> tuple[Any, Any]:
        return 0, self.config.scaling_factor
