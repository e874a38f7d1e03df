"""Blocks fuse as chains do, so that a translated decoder gets the kernels of the hand-written one."""

import jax
import pytest
from flax import nnx

import jaxvae
from jaxvae.families import abstract_model
from jaxvae.kernels.conv import Choice
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.kernels.cases import H100, needs_mosaic_gpu
from tests.translation import manual


@needs_mosaic_gpu
@pytest.mark.slow
def test_fluxs_decoder_lowers_to_the_same_kernels_on_an_h100(monkeypatch):
    """It is the manual's decoder with 16 latent channels."""
    monkeypatch.setattr(_entry, "_target", lambda *_: H100)
    calls, run, names = [], Choice.run, {}

    def spy(choice, operands, *rest):
        fused = (type(operands.hints.source).__name__, operands.residual is not None)
        calls.append((choice.back_end.name, type(choice.method).__name__, choice.method.problem, *fused))
        return run(choice, operands, *rest)

    def kernels(vae):
        calls.clear()
        z = jax.ShapeDtypeStruct((1, 128, 128, 16), "bfloat16")
        text = jax.jit(lambda vae, z: vae.decode(z)).trace(vae, z).lower(lowering_platforms=("cuda",)).as_text()
        return [call for call in calls if call[2].taps != (1, 1, 1)], text.count("mosaic_gpu_v2")

    exec(manual.decoder_source().replace("Conv(4, ", "Conv(16, ").replace("channels=4,", "channels=16,"), names)
    decoder = nnx.eval_shape(lambda: jax.tree.map(lambda x: x.astype("bfloat16"), names["Model"](nnx.Rngs(0))))
    translated = jaxvae.VAE(None, decoder, latent_channels=16, is_video=False, dtype="bfloat16")
    by_hand = abstract_model(reference.config("flux.1", published=True), dtype="bfloat16")
    monkeypatch.setattr(Choice, "run", spy)
    convolutions, count = kernels(by_hand)
    assert len(convolutions) == 33 and count
    assert kernels(translated) == (convolutions, count)
