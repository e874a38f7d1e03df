"""Models whose activations pass float16's range multiply in float16 all the same, and stay right."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxvae
from jaxvae.compilation.target import Target
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.families import checks
from tests.reference import mesh, random, relative_error


@functools.cache
def overflowing(name="sdxl", **fields):
    """Its residual streams start near 1e4, and grow a thousandfold at each change of size."""
    model = reference.torch_model(reference.config(name) | fields)
    for path, weight in model.named_parameters():
        if path.endswith("conv_in.weight") or re.search(r"samplers\.0\.conv\.weight", path):
            weight *= 3e4 if "conv_in" in path else 1e3
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sdxl", {}),
        ("flux.2", {}),
        pytest.param("sdxl", {"mesh": {"batch": 2, "height": 2}}, id="an even mesh", marks=pytest.mark.slow),
        pytest.param("sdxl", {"mesh": {"height": 3, "width": 2}}, id="an uneven mesh"),
    ],
)
def test_both_directions(name, options):
    model, options = overflowing(name), {key: mesh(**axes) for key, axes in options.items()}
    vae = jaxvae.from_torch(model, dtype="float16")
    z, x = checks.inputs(vae, (2, 4, 6))
    y = vae.decode(z, **options)
    assert y.dtype == "float16" and relative_error(y, checks.decoded(model, z)) < 5e-3
    assert relative_error(vae.encode(x, **options).mean, checks.encoded(model, x)[0]) < 5e-3


def test_without_force_upcast_nothing_is_scaled():
    vae = jaxvae.from_torch(overflowing(force_upcast=False), dtype="float16")
    assert not np.isfinite(vae.decode(8 * random(1, 4, 6, 4))).all()


def test_a_damaged_sample_leaves_the_others_as_they_are():
    vae, z = jaxvae.from_torch(overflowing(), dtype="float16"), random(2, 4, 6, 4)
    expected = vae.decode(z)[1]
    z = np.stack([np.full_like(z[0], np.inf), z[1]])
    np.testing.assert_array_equal(vae.decode(z)[1], expected)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{}, {"height": 2}], ids=["one device", "mesh"])
def test_gradients_have_float32s_range(axes):
    model, z, options = overflowing(), random(1, 4, 6, 4), {"mesh": mesh(**axes)} if axes else {}

    def gradients(dtype):
        vae = jaxvae.from_torch(model, dtype=dtype, param_dtype="float32")
        weights, latents = jax.jit(jax.grad(lambda vae, z: (vae.decode(z, **options) ** 2).sum(), (0, 1)))(vae, z)
        return latents, weights.decoder.conv_in.kernel[...], weights.decoder.up_blocks[0].upsamplers[0].conv.kernel[...]

    for actual, expected in zip(gradients("float16"), gradients("float32"), strict=True):
        assert relative_error(actual, expected) < 1e-2


def test_on_a_t4_the_large_convolutions_take_float16(monkeypatch):
    monkeypatch.setattr(_entry, "_target", lambda *_: Target("gpu", (7, 5), 40))
    config = reference.config("sdxl", published=True)
    vae = jaxvae.families.abstract_model(config, dtype="float16")
    decode = jax.jit(lambda vae, z: vae.decode(z, implementation="xla"))
    lowered = decode.trace(vae, jax.ShapeDtypeStruct((1, 32, 32, 4), "float16")).lower(lowering_platforms=("cuda",))
    operands = re.findall(
        r"stablehlo\.convolution.*: \(tensor<\S*x(\d+)x(\w+)>, tensor<\S*x(\w+)>\)", lowered.as_text()
    )
    assert {tuple(dtypes) for channels, *dtypes in operands if int(channels) > 4} == {("f16", "f16")}
