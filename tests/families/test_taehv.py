"""TAEHV against what its author's code gave: see `tests/taehv_samples.py`."""

import functools

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn import functional

import jaxvae
from jaxvae.checkpoints import state_dict
from jaxvae.diffusers import PipelineVAE
from tests import reference
from tests import taehv_samples as samples
from tests.checkpoints.layouts import assert_same_tensors, interpret_shapes
from tests.families import checks
from tests.reference import assert_exact, mesh, random, to_torch, unclamped
from tests.reference import config as reference_config

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taehv")
    return functools.cache(lambda case: jaxvae.load(samples.write_checkpoint(case, folder)))


def check(case, direction, result):
    assert result.shape == samples.CASES[case][direction == "encode"]
    assert_exact(samples.sample(result), unclamped(samples.expected()[f"{case}.{direction}"]))


@pytest.mark.parametrize(
    "case", ["taew2_1", *(pytest.param(case, marks=slow) for case in ("taecvx", "taew2_2_super", "taeltx_2", "taeh3"))]
)
def test_decode(load, case):
    check(case, "decode", load(case).decode(samples.inputs(case)[1]))


@slow
@pytest.mark.parametrize("case", ["taew2_1", "taecvx", "taeltx_2", "taeh3"])
def test_encode(load, case):
    check(case, "encode", load(case).encode(samples.inputs(case)[0]).mean)


@slow
@pytest.mark.parametrize(
    ("direction", "lengths"), [("decode", [1, 3]), ("encode", [1, 4, 8, 0])], ids=["decode", "encode"]
)
def test_a_stream_gives_the_same(load, direction, lengths):
    x = samples.inputs("taew2_1")[direction == "decode"]
    chunks = reference.stream(getattr(load("taew2_1"), f"{direction}_step"), x, lengths)
    assert [chunk.shape[1] for chunk in chunks] == {"decode": [1, 12], "encode": [0, 1, 2, 1]}[direction]
    check("taew2_1", direction, np.concatenate(chunks, 1))


@slow
@pytest.mark.parametrize("direction", ["encode", "decode", "super"])
def test_an_uneven_mesh_gives_the_same(direction):
    vae = samples.narrow_model(super_decoder=direction == "super")
    z, x = checks.inputs(vae, (1, 4, 3, 5))

    def run(**options):
        return vae.encode(x, **options).mean if direction == "encode" else unclamped(vae.decode(z, **options))

    assert_exact(run(mesh=mesh(time=2, height=2)), run())


@slow
def test_a_single_picture_and_its_gradient():
    vae, x, along = samples.narrow_model(), random(1, 1, 12, 8, 3), random(1, 1, 12, 8, 3, seed=1)
    both = jax.jit(jax.value_and_grad(lambda x: (vae.decode(vae.encode(x).mean) * along).sum()))
    gradient = np.asarray(both(x)[1])
    step = 2e-3 * np.sign(gradient)  # Small enough to cross few of the ReLUs' corners.
    assert np.vdot(gradient, step) == pytest.approx(float(both(x + step)[0] - both(x - step)[0]) / 2, rel=0.02)


@slow
def test_in_a_wan_pipeline_it_decodes_the_diffusion_models_own_latents():
    from tests.diffusers.test_pipeline_vae import wan_pipeline

    vae, embeddings = samples.narrow_model(), torch.ones(1, 3, 8)
    pipe = wan_pipeline(PipelineVAE(vae))

    def generate(output_type):
        sizes = {"height": 16, "width": 32, "num_frames": 5, "num_inference_steps": 1, "guidance_scale": 1.0}
        seed = torch.Generator().manual_seed(0)
        return pipe(prompt_embeds=embeddings, generator=seed, output_type=output_type, **sizes).frames

    latents = generate("latent").movedim(1, -1).numpy()
    assert_exact(2 * generate("np") - 1, unclamped(vae.decode(latents)))
    assert pipe.vae.encode(to_torch(random(1, 5, 16, 24, 3))).latent_dist.mode().shape == (1, 4, 2, 4, 6)


def test_it_is_saved_with_the_authors_names_and_layouts(load, tmp_path):
    jaxvae.save(load("taew2_1"), tmp_path)
    again = jaxvae.load(tmp_path)
    assert again.config == load("taew2_1").config
    assert_same_tensors(state_dict(again), samples.weights(samples.shapes("taew2_1")))


@pytest.mark.parametrize(("half", "other"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_a_half_loads_alone(half, other):
    shapes = {name: shape for name, shape in samples.shapes("taeltx_2").items() if name.startswith(half)}
    vae = checks.abstract_model(interpret_shapes(shapes).config)
    assert getattr(vae, other) is None and (vae.time_ratio, vae.space_ratio, vae.latent_channels) == (8, 32, 128)


def test_only_cogvideoxs_keeps_the_start_of_an_even_clip():
    shapes = samples.shapes("taecvx")
    for family, frames in (("taehv", [9, 13]), ("taecvx", [9, 16])):
        vae = checks.abstract_model(interpret_shapes(shapes, family=family).config)
        assert [vae.pixel_shape((1, count, 1, 1, 16))[1] for count in (3, 4)] == frames


def one_block_decoder(weights, z, activation):
    """Decodes the first frame in PyTorch, for a decoder with one stage of one block, before any clamp."""

    def conv(name, x):
        weight, bias = (weights.get(f"decoder.{name}.{last}") for last in ("weight", "bias"))
        return functional.conv2d(x, torch.tensor(weight), None if bias is None else torch.tensor(bias), padding="same")

    x = activation(conv("1", 3 * torch.tanh(to_torch(z[:, 0]) / 3)))
    inner = activation(conv("3.conv.0", torch.cat([x, 0 * x], 1)))
    x = activation(x + conv("3.conv.4", activation(conv("3.conv.2", inner))))
    x = conv("6", conv("5.conv", functional.interpolate(x, scale_factor=2)))
    return conv("8", activation(x))


@pytest.mark.parametrize(
    ("name", "large", "channels", "patch"),
    [
        ("lighttaew2_1", "wan2.1", 16, 1),
        pytest.param("lighttaew2_2", "wan2.2", 48, 2, marks=slow),
        ("lighttaehy1_5", "hunyuan-video-1.5", 32, 2),
    ],
)
def test_lighttae_takes_raw_latents_and_has_its_own_activation_and_pixels(tmp_path, name, large, channels, patch):
    block = {"3.conv.0": (4, 8, 3, 3), "3.conv.2": (4, 4, 3, 3), "3.conv.4": (4, 4, 3, 3)}
    kernels = {
        "1": (4, channels, 3, 3),
        **block,
        "5.conv": (4, 4, 1, 1),
        "6": (4, 4, 3, 3),
        "8": (3 * patch**2, 4, 3, 3),
    }
    shapes = {f"decoder.{layer}.weight": shape for layer, shape in kernels.items()}
    weights = samples.weights(shapes | {f"decoder.{layer}.bias": kernels[layer][:1] for layer in ("1", *block, "8")})
    save_file(weights, tmp_path / f"{name}.safetensors")
    vae, z = jaxvae.load(tmp_path / f"{name}.safetensors"), random(2, 1, 3, 4, channels)

    config = reference_config(large, published=True)
    if channels == 32:
        raw = z / np.float32(config["scaling_factor"])
        pixels = one_block_decoder(weights, raw, functools.partial(functional.leaky_relu, negative_slope=0.2))
    else:
        raw = z * np.float32(config["latents_std"]) + np.float32(config["latents_mean"])
        pixels = 2 * one_block_decoder(weights, raw, functional.relu) - 1
    assert_exact(vae.denormalize(z), raw)
    assert_exact(vae.decode(raw)[:, 0], unclamped(functional.pixel_shuffle(pixels, patch).movedim(1, -1).numpy()))
    assert np.ravel(PipelineVAE(vae).config.latents_std).tolist() == config.get("latents_std", [1] * channels)
