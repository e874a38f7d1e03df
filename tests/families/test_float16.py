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
def overflowing(name="sdxl"):
    """Its first layers and its blocks give values in the millions. Where no norm undoes that, its last layers do."""
    model = reference.torch_model(reference.config(name))
    has_shortcut_to_latents = name in ("dc-ae", "hunyuan-video-1.5")  # They would pass float16's range themselves.
    for network in [model.decoder] if has_shortcut_to_latents else [model.encoder, model.decoder]:
        convs = [weight for weight in network.parameters() if weight.ndim > 3]
        convs[0] *= 1e6
        for path, weight in network.named_parameters():
            if re.search(r"\.conv[12]\.(conv\.)?weight", path) and name != "dc-ae":
                weight *= 1e6
        if name == "taesd":
            convs[-1] *= 1e-6
    return model


def in_float16(name="sdxl"):
    return jaxvae.from_torch(overflowing(name), dtype="float16", param_dtype="float32")


def slow(name, **axes):
    return pytest.param(name, axes, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("sdxl", {"height": 3, "width": 2}),
        slow("wan2.2", height=3),
        *map(slow, ["cogvideox", "hunyuan-video", "hunyuan-video-1.5", "ltx-2", "dc-ae", "taesd"]),
    ],
    ids=str,
)
def test_both_directions(name, axes):
    model, vae, options = overflowing(name), in_float16(name), {"mesh": mesh(**axes)} if axes else {}
    z, x = checks.inputs(vae, (2, 3, 4, 3) if vae.is_video else (2, 4, 6))
    y = vae.decode(z, **options)
    assert y.dtype == "float16" and relative_error(y, checks.decoded(model, z)) < 5e-3
    assert relative_error(vae.encode(x, **options).mean, checks.encoded(model, x)[0]) < 5e-3


def test_a_stream_keeps_its_normed_frames_in_float16():
    vae = in_float16("wan2.1")
    z, _ = checks.inputs(vae, (2, 3, 4, 3))
    first, state = vae.decode_step(z[:, :1])
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.dtype == "float32") < sum(
        x.nbytes for x in jax.tree.leaves(state) if x.dtype == "float16"
    )
    y = np.concatenate([first, vae.decode_step(z[:, 1:], state)[0]], 1)
    assert relative_error(y, checks.decoded(overflowing("wan2.1"), z)) < 5e-3


def test_a_damaged_sample_leaves_the_others_as_they_are():
    vae, z = in_float16(), random(2, 4, 6, 4)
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
