"""TAEHV for MiniMax-H3, whose latents come in clips: five for every 17 frames, and two for the last five."""

import jax
from flax import nnx

from jaxvae.families.tiny.taehv import TAEHV
from jaxvae.models.clips import Clips
from jaxvae.models.config import Config
from jaxvae.models.schedule import Pace
from jaxvae.nn import Layer, Pad, Step
from jaxvae.nn.layer import State
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import take

_CLIPS = Clips(ratio=4, latents=5, overlap=2)
_LEAD_IN = _CLIPS.ratio - 1
"""The frames that a clip's first latent stands for, apart from its one real frame."""


class TAEH3(TAEHV):
    """The encoder takes each clip alone, after black frames. The decoder's memory runs on from clip to clip."""

    _clips = _CLIPS

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        super()._build(config, rngs)
        config.require("decoder_time_factors", self.time_ratio == _CLIPS.ratio, f"a product of {_CLIPS.ratio}")

    def _grouping(self) -> Layer:
        return Pad(((_LEAD_IN, 0), (0, 0), (0, 0)))

    def _trimming(self) -> Layer:
        return _DropLeadIns()

    def _pace(self, direction: str) -> Pace:
        return Pace.in_clips(_CLIPS, direction)

    def streaming_refusal(self, direction: str) -> str | None:
        return None if direction == "encode" else "its latent frames give unequal numbers of frames"


class _DropLeadIns(Layer):
    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        period = _CLIPS.latents * _CLIPS.ratio
        return take(x, TIME, [frame for frame in range(x.shape[TIME]) if frame % period >= _LEAD_IN]), None
