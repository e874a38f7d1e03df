"""HunyuanVideo 1.5: a causal network that resamples by space-to-depth, and attends to every earlier frame."""

import math

import jax
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common import sd_checkpoints
from jaxvae.families.common.blocks import BLOCK_PATHS, GAMMA, Blocks, wrapped_convs
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields
from jaxvae.families.common.family import Family, Match, Networks, Scaling, usual_spec
from jaxvae.families.common.interop import Interop, Musubi, SingleFile
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Streaming
from jaxvae.runtime.tiles import Tiles

_SCALING = Scaling(32, {"scaling_factor": 1.03682}, encoder={"block_out_channels": (128, 256, 512, 1024, 1024)})
_AUTHORS_FIELDS = {"ffactor_temporal": "temporal_compression_ratio", "ffactor_spatial": "spatial_compression_ratio"}


def hunyuan_video_15(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds HunyuanVideo 1.5's autoencoder, which attends to all earlier frames."""
    down, up = _factors(config)
    widens = config.downsample_match_channel or config.upsample_match_channel
    has_room = len(down) < len(config.block_out_channels) or not widens
    config.require("spatial_compression_ratio", has_room, "a last stage that does not resample, to match channels")
    undoes = (math.prod(up), len(up)) == (math.prod(down), len(down))
    config.require("temporal_compression_ratio", undoes, "ratios with which the decoder undoes the encoder")

    def conv(in_width: int, width: int, size: int) -> nn.CausalConv:
        return nn.CausalConv(in_width, width, size, padding_mode="replicate", time_padding_mode="replicate", rngs=rngs)

    blocks = Blocks(conv, norm=lambda width: nn.RMSNorm(width, silu=True))
    streaming = Streaming(remembers_all=True)
    spec = usual_spec(config, 2 ** len(down), FrameRatio(math.prod(down)), encoding=streaming, decoding=streaming)
    return Networks(spec, _encoder(config, blocks, rngs), _decoder(config, blocks, rngs))


def _factors(config: Config) -> tuple[list[int], list[int]]:
    """Returns the factor in time of each stage that resamples space, for the encoder and for the decoder."""
    space, time = config.spatial_compression_ratio, config.temporal_compression_ratio
    reached = [2**stage for stage in range(len(config.block_out_channels))]
    down = [2 if ratio >= space // time else 1 for ratio in reached if ratio < space]
    up = [2 if ratio < time else 1 for ratio in reached if ratio < max(space, time)]
    return down, up


def _encoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    stages, in_width, (in_time, _) = [], widths[0], _factors(config)
    for i, width in enumerate(widths):
        resnets, in_width, down = blocks.residuals(in_width, width, config.layers_per_block), width, None
        if i < len(in_time):
            in_width = widths[i + 1] if config.downsample_match_channel else width
            down = [_downsampler(blocks, width, in_width, (in_time[i], 2, 2))]
        stages.append(nn.Chain(resnets=resnets, downsamplers=down))
    return nn.Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=stages,
        mid_block=_middle(blocks, widths[-1], rngs),
        head=nn.Residual(
            norm_out=blocks.norm(widths[-1]),
            conv_out=blocks.conv(widths[-1], moments, 3),
            shortcut=nn.AverageChannels(moments),
        ),
    )


def _decoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    widths = config.block_out_channels[::-1]
    stages, in_width, (_, in_time) = [], widths[0], _factors(config)
    for i, width in enumerate(widths):
        resnets, in_width, up = blocks.residuals(in_width, width, config.layers_per_block + 1), width, None
        if i < len(in_time):
            in_width = widths[i + 1] if config.upsample_match_channel else width
            up = [_upsampler(blocks, width, in_width, (in_time[i], 2, 2))]
        stages.append(nn.Chain(resnets=resnets, upsamplers=up))
    return nn.Chain(
        stem=nn.Residual(
            conv_in=blocks.conv(config.latent_channels, widths[0], 3), shortcut=nn.RepeatChannels(widths[0])
        ),
        mid_block=_middle(blocks, widths[0], rngs),
        up_blocks=stages,
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )


def _middle(blocks: Blocks, width: int, rngs: nnx.Rngs) -> nn.Chain:
    return blocks.middle(width, nn.Attention(width, nn.RMSNorm(width), causal=True, fused_qkv=False, rngs=rngs))


def _downsampler(blocks: Blocks, in_width: int, width: int, factors: tuple[int, int, int]) -> nn.Residual:
    return nn.Residual(
        conv=blocks.conv(in_width, width // math.prod(factors), 3),
        fold=_CausalFold(factors),
        first_frame_twice=nn.TileChannels(width),
        shortcut=nn.Chain(_CausalFold(factors), nn.AverageChannels(width)),
    )


def _upsampler(blocks: Blocks, in_width: int, width: int, factors: tuple[int, int, int]) -> nn.Residual:
    return nn.Residual(
        conv=blocks.conv(in_width, width * math.prod(factors), 3),
        unfold=_CausalFold(factors, inverse=True),
        first_frame_halved=nn.TileChannels(width),
        shortcut=nn.Chain(_CausalFold(factors, inverse=True), nn.RepeatChannels(width)),
    )


class _CausalFold(nn.Layer):
    """Moves cells of positions into channels, or back if `inverse`. A clip's first frame is folded in space only."""

    def __init__(self, factors: tuple[int, int, int], *, inverse: bool = False) -> None:
        self.factors, self.inverse = factors, inverse

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        factors = self.factors
        if step.first:
            x, factors = nn.first_frame_only(x), (1, *factors[1:])
        return (nn.unfold if self.inverse else nn.fold)(x, factors, "thwc"), None


def _match(info: CheckpointInfo) -> Match:
    fits = info.has_name(r"\.norm1\.gamma") and info.has_name(sd_checkpoints.WRAPPED_CONV)
    return Match.LIKELY if fits else Match.NO


def _infer(info: CheckpointInfo) -> Fields:
    config = sd_checkpoints.infer_stages(info, ".conv")
    stages = range(len(config["block_out_channels"]))
    firsts = [f"encoder.down_blocks.{i}.resnets.0.conv1.conv" for i in stages]
    following = [*firsts[1:], "encoder.mid_block.resnets.0.conv1.conv"]
    downsamplers = info.indices("encoder.down_blocks.{i}.downsamplers")
    folds = [
        info.inputs(following[i]) // info.outputs(f"encoder.down_blocks.{i}.downsamplers.0.conv.conv")
        for i in downsamplers
    ]
    up_firsts = [f"decoder.up_blocks.{i}.resnets.0.conv1.conv" for i in stages]
    has_room = len(folds) < len(stages)

    def keep_width(convs: list[str]) -> bool:
        return all(info.inputs(conv) == info.outputs(conv) for conv in convs)

    return config | {
        "spatial_compression_ratio": 2 ** len(folds),
        "temporal_compression_ratio": 2 ** folds.count(8),
        "downsample_match_channel": has_room and keep_width(firsts),
        "upsample_match_channel": has_room and keep_width(up_firsts),
    }


def _single_file(config: Config) -> SingleFile:
    published = {name: value for name, value in HUNYUAN_VIDEO_15.defaults.items() if name not in _SCALING.fields}
    return sd_checkpoints.single_file(config, _SCALING.encoder, published, unit_axes=0, reverse_decoder=False)


HUNYUAN_VIDEO_15 = Family(
    name="hunyuan-video-1.5",
    networks=hunyuan_video_15,
    class_name="AutoencoderKLHunyuanVideo15",
    defaults={
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 32,
        **_SCALING.encoder,
        "layers_per_block": 2,
        "spatial_compression_ratio": 16,
        "temporal_compression_ratio": 4,
        "downsample_match_channel": True,
        "upsample_match_channel": True,
        **_SCALING.fields,
    },
    authors_configs={"AutoencoderKLConv3D": lambda stated: sd_checkpoints.translate_config(stated, _AUTHORS_FIELDS)},
    match=_match,
    rename=lambda info: sd_checkpoints.authors_names(info, reverse_decoder=False),
    infer=_infer,
    paths=(*BLOCK_PATHS, GAMMA, wrapped_convs("conv"), (r"\.(stem|head)\.", "."), (r"\.proj\.", ".proj_out.")),
    ranks=((sd_checkpoints.PROJECTIONS, 5), (r"\.gamma$", 4)),
    scaling=_SCALING,
    tiles=lambda config: Tiles(256, 192),
    interop=Interop(comfyui="raw", musubi=(Musubi("hunyuan_video_1_5", "hv15", "raw"),), single_file=_single_file),
)
FAMILIES = (HUNYUAN_VIDEO_15,)
