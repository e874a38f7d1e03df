"""TAEHV for MiniMax-H3, whose latents come in clips: five for every 17 frames, and two for the last five."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common.networks import Networks
from jaxvae.families.tiny.taehv import build
from jaxvae.nn import Layer, Pad, State, Step
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import take
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FixedClips
from jaxvae.runtime.spec import Streaming

_CLIPS = FixedClips(ratio=4, latents=5, overlap=2)
_LEAD_IN = _CLIPS.ratio - 1
"""The frames that a clip's first latent stands for, apart from its one real frame."""


def taeh3(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds TAEH3. Its encoder takes each clip alone, after black frames; its decoder's memory runs on."""
    networks = build(config, Pad(((_LEAD_IN, 0), (0, 0), (0, 0))), _DropLeadIns(), rngs)
    config.require("decoder_time_factors", networks.spec.time_ratio == _CLIPS.ratio, f"a product of {_CLIPS.ratio}")
    decoding = Streaming("its latent frames give unequal numbers of frames")
    return networks._replace(spec=dataclasses.replace(networks.spec, frames=_CLIPS, decoding=decoding))


class _DropLeadIns(Layer):
    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        period = _CLIPS.latents * _CLIPS.ratio
        return take(x, TIME, [frame for frame in range(x.shape[TIME]) if frame % period >= _LEAD_IN]), None
