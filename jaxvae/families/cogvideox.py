"""CogVideoX: causal convolutions between norms that span one chunk of the clip, so its chunks are part of the model."""

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common import sd_checkpoints, sd_networks
from jaxvae.families.common.blocks import BLOCK_PATHS, Blocks, halving_conv, wrapped_convs
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields
from jaxvae.families.common.family import Family, Match, Networks, Scaling, usual_spec
from jaxvae.families.common.sd_networks import Stages
from jaxvae.nn import AverageFrames, CausalConv, Chain, Conv, RepeatFrames, SpatialNorm
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import PairedFrames
from jaxvae.runtime.spec import Model, Streaming
from jaxvae.runtime.tiles import Tiles

_DOWN, _UP = "CogVideoXDownBlock3D", "CogVideoXUpBlock3D"
_RELEASES = {
    "cogvideox-2b": Scaling(16, {"scaling_factor": 1.15258426}),
    "cogvideox-5b": Scaling(16, {"scaling_factor": 0.7}),
}

# The frames and the latent frames of a chunk, as in diffusers. A frame that is left over joins the first chunk.
_CHUNK_FRAMES, _CHUNK_LATENTS = 8, 2


def cogvideox(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds CogVideoX's autoencoder, whose group norms take their statistics over fixed chunks of frames."""
    sd_networks.check(config, _DOWN, _UP, fewest_stages=3)
    config.require("act_fn", config.act_fn in ("silu", "swish"), "'silu'")
    groups = config.norm_num_groups

    def conv(in_width: int, width: int, size: int) -> CausalConv:
        return CausalConv(in_width, width, size, time_padding_mode="replicate", rngs=rngs)

    def downsampler(stage: int, width: int) -> Chain:
        return Chain(time=AverageFrames() if stage < 2 else None, conv=halving_conv(width, rngs))

    def upsampler(stage: int, width: int) -> Chain:
        # The convolution takes frames singly, so repeating them after it gives the same for half the work.
        return Chain(
            conv=Conv(width, width, (3, 3), upsample=True, rngs=rngs),
            time=RepeatFrames(even_doubles_all=True) if stage < 2 else None,
        )

    plain = sd_networks.group_normed(config, conv, config.norm_eps)
    guided = Blocks(conv, norm=lambda width: SpatialNorm(width, config.latent_channels, groups, rngs=rngs))
    encoder = sd_networks.encoder(config, plain, Stages(downsampler), attention=None, quant=False)
    decoder = sd_networks.decoder(config, guided, Stages(upsampler), attention=None, quant=False)
    spec = usual_spec(
        config,
        2 ** (len(config.block_out_channels) - 1),
        PairedFrames(4),
        encoding=Streaming(first=_CHUNK_FRAMES, chunk=_CHUNK_LATENTS, fixed=True),
        decoding=Streaming(first=_CHUNK_LATENTS, chunk=_CHUNK_LATENTS, fixed=True),
        condition=_latents_as_condition,
    )
    return Networks(spec, encoder, decoder)


def _latents_as_condition(model: Model, x: jax.Array, timestep: jax.Array | None) -> jax.Array:
    """Hands the step's input to the decoder's spatial norms."""
    return x


def _infer(info: CheckpointInfo) -> Fields:
    config = sd_checkpoints.infer_group_normed_stages(info, ".conv", _DOWN, _UP)
    return config | sd_checkpoints.infer_quant_convs(info) | sd_checkpoints.infer_strided_time(config)


def _tiles(config: Config) -> Tiles | None:
    """Returns tiles of half the training size, which overlap by a sixth of the height and a fifth of the width."""
    height, width = ((side or 0) // 2 for side in (config.sample_height, config.sample_width))
    return Tiles((height, width), (height * 5 // 6, width * 4 // 5)) if min(height, width) > 1 else None


COGVIDEOX = Family(
    name="cogvideox",
    networks=cogvideox,
    class_name="AutoencoderKLCogVideoX",
    defaults={
        "in_channels": 3,
        "out_channels": 3,
        "down_block_types": (_DOWN,) * 4,
        "up_block_types": (_UP,) * 4,
        "block_out_channels": (128, 256, 256, 512),
        "latent_channels": 16,
        "layers_per_block": 3,
        "act_fn": "silu",
        "norm_eps": 1e-6,
        "norm_num_groups": sd_checkpoints.GROUPS,
        **_RELEASES["cogvideox-2b"].fields,
        # The rest play no part in diffusers' untiled model, nor in its pipelines' scaling of a video's latents.
        "sample_height": 480,
        "sample_width": 720,
        "shift_factor": None,
        "latents_mean": None,
        "latents_std": None,
        "force_upcast": True,
        "invert_scale_latents": False,
    },
    types=dict.fromkeys(("sample_height", "sample_width"), int | None),
    unread_scaling=lambda config: ("shift_factor", "latents_mean", "latents_std"),
    fixed={"temporal_compression_ratio": 4, "use_quant_conv": False, "use_post_quant_conv": False},
    match=lambda info: Match.CERTAIN if info.has_name(r"\.conv_y\.") else Match.NO,
    rename=sd_checkpoints.authors_names,
    infer=_infer,
    paths=(*BLOCK_PATHS, wrapped_convs("conv_y", "conv_b")),
    ranks=((r"\.conv_[yb]\.conv\.weight$", 5),),
    releases=_RELEASES,
    tiles=_tiles,
)
FAMILIES = (COGVIDEOX,)
