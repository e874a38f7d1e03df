"""Twelve of diffusers' classes that have no family: each half equals diffusers', on one device and on a mesh."""

import math
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxvae
from tests import reference
from tests.parallel.helpers import collectives
from tests.translation.autoencoders import CONFIGS, tiny, torch_decode, torch_encode
from tests.translation.checks import assert_passes_ruff

MANUAL = Path(__file__).parents[2] / "docs" / "translation.md"
FRAMES, ROWS, COLUMNS, DEVICES = 6, 7, 3, 3
"""The latents' size, which translation does not try, and the devices that share their rows."""


def in_the_manual(name):
    """Returns the table's cells on the length of a clip, and on whether the encoder and the decoder stream."""
    (cells,) = re.findall(rf"^\| `{name}` \| (.*) \|$", MANUAL.read_text(), re.M)
    return cells.split(" | ")[:3]


def streams(vae, direction):
    refusal = vae.streaming_refusal(direction)
    return "yes" if refusal is None else "with `max_frames`" if "max_frames" in refusal else "no"


def test_the_manual_lists_them_all():
    assert all(map(in_the_manual, CONFIGS))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_class(name):
    import time; t=time.process_time()
    module, mesh = tiny(name), reference.mesh(height=DEVICES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vae = jaxvae.from_torch(module)
    open(f"/tmp/tr/{name}.py","w").write(jaxvae.translation.source_of(vae))
    print("\nXX", name, time.process_time()-t, [str(w.message)[:70] for w in caught], vae.streaming_refusal("encode"), "|", vae.streaming_refusal("decode"), flush=True)
    fixed = re.findall(r"fixes time at (\d+)", " ".join(str(each.message) for each in caught))
    shape = vae.pixel_shape((1, *[FRAMES] * vae.is_video, ROWS, COLUMNS, vae.latent_channels))
    x = reference.random(*((1, int(fixed[0]), *shape[2:]) if fixed else shape))
    moments = torch_encode(module, x)
    z = moments[..., : vae.latent_channels]

    def encode(vae, x, **options):
        posterior = vae.encode(x, **options)
        return jnp.concatenate([posterior.mean, posterior.logvar], -1)[..., : moments.shape[-1]]

    for run, given, expected in ((encode, x, moments), (jaxvae.VAE.decode, z, torch_decode(module, z))):
        on_mesh = jax.jit(lambda vae, x, run=run: run(vae, x, mesh=mesh)).lower(vae, given).compile()
        for y in run(vae, given), on_mesh(vae, given):  # A half that streams runs in chunks.
            print(f"{name}: {abs(y - expected).max() / abs(expected).max():.1e}")
            reference.assert_exact(y, expected)
        # A result that the mesh does not divide is handed to every device.
        padded = (*expected.shape[-4:-3], math.ceil(expected.shape[-3] / DEVICES) * DEVICES, *expected.shape[-2:])
        gathered = [each.shape for each in collectives(on_mesh, "all-gather") if each.shape[-4:] != padded]
        assert all(math.prod(each[-3:-1]) <= (ROWS + DEVICES) * COLUMNS for each in gathered), gathered

    print("XX total", time.process_time()-t, flush=True)
    assert_passes_ruff(jaxvae.translation.source_of(vae))
    length = "fixed" if fixed else "free" if vae.is_video else "images"
    assert in_the_manual(name) == [length, streams(vae, "encode"), streams(vae, "decode")]
