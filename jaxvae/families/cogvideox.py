"""CogVideoX: causal convolutions between norms that span one chunk of the clip, so its chunks are part of the model."""

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common import ladder, ladder_files
from jaxvae.families.common.blocks import BLOCK_PATHS, Blocks, wrapped_convs
from jaxvae.families.common.evidence import Evidence, Fields
from jaxvae.families.common.networks import Networks, usual_spec
from jaxvae.families.common.record import Family, Match, Scaling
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

_CHUNK_FRAMES = {"encode": 8, "decode": 2}
"""As in diffusers. A frame that is left over joins the first chunk."""


def cogvideox(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds CogVideoX's autoencoder, whose group norms take their statistics over fixed chunks of frames."""
    ladder.check(config, _DOWN, _UP, fewest_stages=3)
    config.require("act_fn", config.act_fn in ("silu", "swish"), "'silu'")
    groups = config.norm_num_groups

    def conv(before: int, width: int, size: int) -> CausalConv:
        return CausalConv(before, width, size, time_padding_mode="replicate", rngs=rngs)

    def downsampler(stage: int, width: int) -> Chain:
        return Chain(
            time=AverageFrames() if stage < 2 else None,
            conv=Conv(width, width, (3, 3), 2, padding=((0, 1), (0, 1)), rngs=rngs),
        )

    def upsampler(stage: int, width: int) -> Chain:
        # The convolution takes frames singly, so repeating them after it gives the same for half the work.
        return Chain(
            conv=Conv(width, width, (3, 3), upsample=True, rngs=rngs),
            time=RepeatFrames(even_doubles_all=True) if stage < 2 else None,
        )

    plain = ladder.group_normed(config, conv, config.norm_eps)
    guided = Blocks(conv, norm=lambda width: SpatialNorm(width, config.latent_channels, groups, rngs=rngs))
    encoder = ladder.encoder(config, plain, downsampler, attention=None, quant=False)
    decoder = ladder.decoder(config, guided, upsampler, attention=None, quant=False)
    spec = usual_spec(
        config,
        2 ** (len(config.block_out_channels) - 1),
        PairedFrames(4),
        encoding=Streaming(first=_CHUNK_FRAMES["encode"], chunk=_CHUNK_FRAMES["decode"], fixed=True),
        decoding=Streaming(first=_CHUNK_FRAMES["decode"], chunk=_CHUNK_FRAMES["decode"], fixed=True),
        condition=_latents_as_condition,
    )
    return Networks(spec, encoder, decoder)


def _latents_as_condition(model: Model, x: jax.Array, timestep: jax.Array | None) -> jax.Array:
    """Hands the step's input to the decoder's spatial norms."""
    return x


def _infer(evidence: Evidence) -> Fields:
    config = ladder_files.infer_group_normed_stages(evidence, ".conv", _DOWN, _UP)
    return config | ladder_files.infer_quant_convs(evidence) | ladder_files.infer_strided_time(config)


def _tiles(config: Config) -> Tiles | None:
    """Half of the picture that it was trained on, overlapping by a sixth of the height and a fifth of the width."""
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
        "norm_num_groups": ladder_files.GROUPS,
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
    fixed={
        "temporal_compression_ratio": 4,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
    match=lambda evidence: Match.CERTAIN if evidence.mentions(r"\.conv_y\.") else Match.NO,
    rename=ladder_files.authors_names,
    infer=_infer,
    paths=(*BLOCK_PATHS, wrapped_convs("conv_y", "conv_b")),
    ranks=((r"\.conv_[yb]\.conv\.weight$", 5),),
    releases=_RELEASES,
    tiles=_tiles,
)
FAMILIES = (COGVIDEOX,)
