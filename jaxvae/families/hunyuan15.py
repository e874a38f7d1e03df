"""HunyuanVideo 1.5: a causal network that resamples by folding, and whose attention remembers every earlier frame."""

import math

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common import ladder_files
from jaxvae.families.common.blocks import BLOCK_PATHS, GAMMA, Blocks, wrapped_convs
from jaxvae.families.common.evidence import Evidence, Fields
from jaxvae.families.common.exchange import ComfyUINetwork, Exchange, Musubi, SingleFile
from jaxvae.families.common.networks import Networks, usual_spec
from jaxvae.families.common.record import Family, Match, Scaling
from jaxvae.nn import (
    Attention,
    AverageChannels,
    CausalConv,
    Chain,
    Layer,
    RepeatChannels,
    Residual,
    RMSNorm,
    State,
    Step,
    TileChannels,
    first_frame_only,
    fold,
    unfold,
)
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

    def conv(before: int, width: int, size: int) -> CausalConv:
        return CausalConv(before, width, size, padding_mode="replicate", time_padding_mode="replicate", rngs=rngs)

    blocks = Blocks(conv, norm=lambda width: RMSNorm(width, silu=True))
    streaming = Streaming(remembers_all=True)
    spec = usual_spec(config, 2 ** len(down), FrameRatio(math.prod(down)), encoding=streaming, decoding=streaming)
    return Networks(spec, _encoder(config, blocks, rngs), _decoder(config, blocks, rngs))


def _factors(config: Config) -> tuple[list[int], list[int]]:
    """For each stage that halves space, by how much it divides time; and likewise for the decoder's."""
    space, time = config.spatial_compression_ratio, config.temporal_compression_ratio
    reached = [2**stage for stage in range(len(config.block_out_channels))]
    down = [2 if ratio >= space // time else 1 for ratio in reached if ratio < space]
    up = [2 if ratio < time else 1 for ratio in reached if ratio < max(space, time)]
    return down, up


def _encoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    stages, before, (in_time, _) = [], widths[0], _factors(config)
    for i, width in enumerate(widths):
        resnets, before, down = blocks.residuals(before, width, config.layers_per_block), width, None
        if i < len(in_time):
            before = widths[i + 1] if config.downsample_match_channel else width
            down = [_downsampler(blocks, width, before, (in_time[i], 2, 2))]
        stages.append(Chain(resnets=resnets, downsamplers=down))
    return Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=stages,
        mid_block=_middle(blocks, widths[-1], rngs),
        head=Residual(
            norm_out=blocks.norm(widths[-1]),
            conv_out=blocks.conv(widths[-1], moments, 3),
            shortcut=AverageChannels(moments),
        ),
    )


def _decoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> Chain:
    widths = config.block_out_channels[::-1]
    stages, before, (_, in_time) = [], widths[0], _factors(config)
    for i, width in enumerate(widths):
        resnets, before, up = blocks.residuals(before, width, config.layers_per_block + 1), width, None
        if i < len(in_time):
            before = widths[i + 1] if config.upsample_match_channel else width
            up = [_upsampler(blocks, width, before, (in_time[i], 2, 2))]
        stages.append(Chain(resnets=resnets, upsamplers=up))
    return Chain(
        stem=Residual(conv_in=blocks.conv(config.latent_channels, widths[0], 3), shortcut=RepeatChannels(widths[0])),
        mid_block=_middle(blocks, widths[0], rngs),
        up_blocks=stages,
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )


def _middle(blocks: Blocks, width: int, rngs: nnx.Rngs) -> Chain:
    return blocks.middle(width, Attention(width, RMSNorm(width), causal=True, fused_qkv=False, rngs=rngs))


def _downsampler(blocks: Blocks, before: int, width: int, factors: tuple[int, int, int]) -> Residual:
    return Residual(
        conv=blocks.conv(before, width // math.prod(factors), 3),
        fold=_Fold(factors),
        first_frame_twice=TileChannels(width),
        shortcut=Chain(_Fold(factors), AverageChannels(width)),
    )


def _upsampler(blocks: Blocks, before: int, width: int, factors: tuple[int, int, int]) -> Residual:
    return Residual(
        conv=blocks.conv(before, width * math.prod(factors), 3),
        unfold=_Fold(factors, inverse=True),
        first_frame_halved=TileChannels(width),
        shortcut=Chain(_Fold(factors, inverse=True), RepeatChannels(width)),
    )


class _Fold(Layer):
    """Folds cells into channels, or back if `inverse`. A clip's first frame is folded in space only."""

    def __init__(self, factors: tuple[int, int, int], *, inverse: bool = False) -> None:
        self.factors, self.inverse = factors, inverse

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        factors = self.factors
        if step.first:
            x, factors = first_frame_only(x), (1, *factors[1:])
        return (unfold if self.inverse else fold)(x, factors, "thwc"), None


def _match(evidence: Evidence) -> Match:
    fits = evidence.mentions(r"\.norm1\.gamma") and evidence.mentions(ladder_files.WRAPPED_CONV)
    return Match.LIKELY if fits else Match.NO


def _infer(evidence: Evidence) -> Fields:
    config = ladder_files.infer_stages(evidence, ".conv")
    stages = range(len(config["block_out_channels"]))
    firsts = [f"encoder.down_blocks.{i}.resnets.0.conv1.conv" for i in stages]
    following = [*firsts[1:], "encoder.mid_block.resnets.0.conv1.conv"]
    downsamplers = evidence.indices("encoder.down_blocks.{i}.downsamplers")
    folds = [
        evidence.inputs(following[i]) // evidence.outputs(f"encoder.down_blocks.{i}.downsamplers.0.conv.conv")
        for i in downsamplers
    ]

    has_room = len(folds) < len(stages)

    def keep_width(convs: list[str]) -> bool:
        return all(evidence.inputs(conv) == evidence.outputs(conv) for conv in convs)

    return config | {
        "spatial_compression_ratio": 2 ** len(folds),
        "temporal_compression_ratio": 2 ** folds.count(8),
        "downsample_match_channel": has_room and keep_width(firsts),
        "upsample_match_channel": has_room
        and keep_width([f"decoder.up_blocks.{i}.resnets.0.conv1.conv" for i in stages]),
    }


def _single_file(config: Config) -> SingleFile:
    published = {name: value for name, value in HUNYUAN_VIDEO_15.defaults.items() if name not in _SCALING.fields}
    network = ComfyUINetwork(_SCALING.encoder, published)
    return ladder_files.single_file(config, network, unit_axes=0, reverse_decoder=False)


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
    authors_configs={"AutoencoderKLConv3D": lambda stated: ladder_files.translate_config(stated, _AUTHORS_FIELDS)},
    match=_match,
    rename=lambda evidence: ladder_files.authors_names(evidence, reverse_decoder=False),
    infer=_infer,
    paths=(*BLOCK_PATHS, GAMMA, wrapped_convs("conv"), (r"\.(stem|head)\.", "."), (r"\.proj\.", ".proj_out.")),
    ranks=((ladder_files.PROJECTIONS, 5), (r"\.gamma$", 4)),
    scaling=_SCALING,
    tiles=lambda config: Tiles(256, 192),
    exchange=Exchange(
        comfyui="raw",
        musubi=(Musubi("hunyuan_video_1_5", "hv15", "raw"),),
        single_file=_single_file,
    ),
)
FAMILIES = (HUNYUAN_VIDEO_15,)
