"""A whole family, written as docs/architecture.md says. It has no distribution and no class in diffusers."""

import jax
import jax.numpy as jnp

from jaxvae import nn
from jaxvae.families.common.checkpoint import RenameTable
from jaxvae.families.common.family import Buffer, Family, Match, Networks, Scaling
from jaxvae.runtime.spec import Spec


def toy(config, dtype, rngs):
    latents = config.latent_channels
    encoder = nn.Chain(squeeze=nn.Conv(3, latents, (2, 2), 2, padding=0, rngs=rngs)) if config.has_encoder else None
    decoder = nn.Chain(stretch=nn.Conv(latents, 3, (3, 3), upsample=True, rngs=rngs), clamp=jax.nn.tanh)
    decoder.steps = Buffer(jnp.int32(0))
    spec = Spec(space_ratio=2, frames=None, latent_channels=latents, scale=config.scaling_factor)
    return Networks(spec, encoder, decoder)


def infer(info):
    latents = info.inputs("decoder.stretch")
    return {"latent_channels": latents, "has_encoder": info.has("encoder"), "scaling_factor": None}


FAMILIES = (
    Family(
        name="toy",
        networks=toy,
        class_name="Toy",
        in_diffusers=False,
        defaults={"latent_channels": 2, "has_encoder": True, "scaling_factor": None},
        marker_tensor=r"(decoder\.)?(grow|stretch)\.weight",
        match=lambda info: Match.CERTAIN if info.has_name(r"grow\.|stretch\.") else Match.NO,
        rename=lambda info: RenameTable(
            {"decoder.grow": "decoder.stretch", "grow": "decoder.stretch", "steps": "decoder.steps"}
        ),
        infer=infer,
        halves_load_alone=True,
        scaling=Scaling(2, {"scaling_factor": 0.5}),
    ),
)
