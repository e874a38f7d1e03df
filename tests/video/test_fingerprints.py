"""A fingerprint tells encoders apart, and does not depend on dtype, layout or decoder."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.checkpoints import save_single_file
from jaxvae.video import are_other_encoders, fingerprint
from tests.planning.models import abstract_model, random_model

DTYPES = ("float32", "bfloat16", "float16")


@pytest.mark.slow
def test_dtype_and_layout_make_no_difference(tmp_path):
    prints = []
    for stored in DTYPES:
        save_single_file(jaxvae.load("demo", dtype=stored), tmp_path / f"wan {stored}.safetensors")
        prints.append(fingerprint(jaxvae.load(tmp_path / f"wan {stored}.safetensors", dtype="float16")))
        prints.append(fingerprint(jaxvae.load("demo", dtype=stored)))
    assert all(prints) and not any(itertools.starmap(are_other_encoders, itertools.combinations(prints, 2)))


def test_rounding_never_changes_a_fingerprint_at_any_scale():
    random, vae = np.random.default_rng(0), jaxvae.VAE(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), None, latent_channels=1)
    for _ in range(200):
        scale = 10 ** random.uniform(-12, 3)
        model = jax.tree.map(lambda w, scale=scale: (scale * random.normal(size=w.shape)).astype("f4"), vae)
        rounded = [
            jax.tree.map(lambda w, a=a, b=b: w.astype(a).astype(b), model) for a, b in itertools.product(DTYPES, DTYPES)
        ]
        prints = {fingerprint(each) for each in rounded}
        assert not any(itertools.starmap(are_other_encoders, itertools.combinations(prints, 2)))


@pytest.mark.parametrize("half", ["encoder", "decoder"])
@pytest.mark.parametrize("change", ["one small step of training", "one tensor scaled"])
def test_only_a_change_to_the_encoder_shows(half, change):
    vae, random = jaxvae.load("demo"), np.random.default_rng(0)
    before = fingerprint(vae)
    if change == "one tensor scaled":
        getattr(vae, half).conv_in.kernel[...] *= 1.02
    else:
        for _, weight in nnx.to_flat_state(nnx.state(getattr(vae, half))):
            weight[...] += 1e-5 * random.choice([-1, 1], weight.shape).astype("f4")
    assert are_other_encoders(before, fingerprint(vae)) == (half == "encoder")


def test_a_model_without_weights_matches_any_and_nonsense_matches_none():
    real = fingerprint(random_model("wan2.1"))
    assert fingerprint(abstract_model("wan2.1")) == "" and not are_other_encoders("", real)
    assert all(are_other_encoders(text, real) for text in ("a", "a b", "é é", real[:-4]))
