"""A whole family, written as docs/extending.md says. It has no distribution and no class in diffusers."""

import jax
import jax.numpy as jnp

from jaxvae import nn
from jaxvae.families.common.base import Buffer, ConfiguredVAE
from jaxvae.families.common.names import Table
from jaxvae.families.common.record import Family, Match, Scaling


class Toy(ConfiguredVAE):
    def _build(self, config, rngs):
        self.is_video, self.space_ratio, self.latent_channels = False, 2, config.latent_channels
        latents = config.latent_channels
        squeeze = nn.Conv(3, latents, (2, 2), 2, padding=0, rngs=rngs)
        self.encoder = nn.Chain(squeeze=squeeze) if config.has_encoder else None
        stretch = nn.Conv(latents, 3, (3, 3), upsample=True, rngs=rngs)
        self.decoder = nn.Chain(stretch=stretch, clamp=jax.nn.tanh)
        self.decoder.steps = Buffer(jnp.int32(0))

    def _statistics(self):
        return 0, self.config.scaling_factor


def infer(evidence):
    latents = evidence.inputs("decoder.stretch")
    return {"latent_channels": latents, "has_encoder": evidence.has("encoder"), "scaling_factor": None}


FAMILIES = (
    Family(
        name="toy",
        network=Toy,
        class_name="Toy",
        in_diffusers=False,
        defaults={"latent_channels": 2, "has_encoder": True, "scaling_factor": None},
        landmark=r"(decoder\.)?(grow|stretch)\.weight",
        match=lambda evidence: Match.CERTAIN if evidence.mentions(r"grow\.|stretch\.") else Match.NO,
        rename=lambda evidence: Table(
            {"decoder.grow": "decoder.stretch", "grow": "decoder.stretch", "steps": "decoder.steps"}
        ),
        infer=infer,
        halves_load_alone=True,
        scaling=Scaling(2, {"scaling_factor": 0.5}),
    ),
)
