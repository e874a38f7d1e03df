"""Twelve of diffusers' classes that have no family: each half equals diffusers', on one device and on a mesh."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvae
from tests import reference
from tests.parallel.helpers import collectives
from tests.translation import manual
from tests.translation.autoencoders import CONFIGS, tiny, torch_decode, torch_encode
from tests.translation.checks import assert_passes_ruff

FRAMES, ROWS, COLUMNS, DEVICES = 6, 7, 3, 3
"""The latents' size, which translation does not try, and the devices that share their rows."""


def streams(vae, direction, x, expected):
    """A half that streams by itself has been run in chunks already. One that attends along time is run so here."""
    refusal = vae.streaming_refusal(direction)
    if "max_frames" not in (refusal or ""):
        return "no" if refusal else "yes"
    step = jaxvae.stream(getattr(vae, f"{direction}r"), max_frames=x.shape[1])
    chunks = reference.stream(step, x, [x.shape[1] // 2, x.shape[1] - x.shape[1] // 2])
    reference.assert_exact(np.concatenate(chunks, 1), expected)
    return "with `max_frames`"


def test_the_manual_lists_them_all():
    assert all(map(manual.table_row, CONFIGS))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_class(name):
    module, mesh = tiny(name), reference.mesh(height=DEVICES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vae = jaxvae.from_torch(module)
    x = reference.random(*vae.pixel_shape((1, *[FRAMES] * vae.is_video, ROWS, COLUMNS, vae.latent_channels)))
    moments = torch_encode(module, x)
    z = moments[..., : vae.latent_channels]
    pixels = torch_decode(module, z)

    def encode(vae, x, **options):
        posterior = vae.encode(x, **options)
        return jnp.concatenate([posterior.mean, posterior.logvar], -1)[..., : moments.shape[-1]]

    for run, given, expected in ((encode, x, moments), (jaxvae.VAE.decode, z, pixels)):
        on_mesh = jax.jit(lambda vae, x, run=run: run(vae, x, mesh=mesh)).lower(vae, given).compile()
        for y in run(vae, given), on_mesh(vae, given):  # A half that streams runs in chunks.
            print(f"{name}: {abs(y - expected).max() / abs(expected).max():.1e}")
            reference.assert_exact(y, expected)
        # A result that the mesh does not divide is handed to every device.
        padded = (*expected.shape[-4:-3], math.ceil(expected.shape[-3] / DEVICES) * DEVICES, *expected.shape[-2:])
        gathered = [each.shape for each in collectives(on_mesh, "all-gather") if each.shape[-4:] != padded]
        assert all(math.prod(each[-3:-1]) <= (ROWS + DEVICES) * COLUMNS for each in gathered), gathered

    assert_passes_ruff(jaxvae.translation.source_of(vae))
    is_limited = any("PyTorch's code limits time" in str(each.message) for each in caught)
    length = "limited" if is_limited else "any" if vae.is_video else "images"
    assert manual.table_row(name) == [length, streams(vae, "encode", x, moments), streams(vae, "decode", z, pixels)]
