"""Whole models through the GPU back ends: on a GPU at the published widths, and in Triton's interpreter."""

import copy
import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.compilation.target import default_target
from jaxvae.kernels.conv import Choice, back_end_for, backward
from jaxvae.kernels.conv.fusion_hints import Affine, Products, Rescaled
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.kernels import interpreter
from tests.reference import relative_error

KERNELS = ("mosaic_gpu", "triton")


def applicable_back_ends():
    names = []
    for name in KERNELS:
        try:
            names.append(back_end_for(default_target(), "bfloat16", name).name)
        except ValueError:
            continue
    return names or pytest.skip("needs a GPU on which the kernels run")


def in_diffusers(model, direction, x, rounding="bfloat16"):
    """Its result in true float32, and in bfloat16 or in its default float32, which is TensorFloat-32."""
    import torch

    torch.cuda.set_per_process_memory_fraction(0.2)  # cuDNN takes what it can, and other tests share the GPU.
    results, model = [], copy.deepcopy(model)
    for dtype in torch.float32, getattr(torch, rounding):
        tensor = reference.to_torch(x)
        tensor = reference.their_pixels(model, tensor) if direction == "encode" else tensor
        tensor, model = tensor.contiguous().to("cuda", dtype), model.to("cuda", dtype)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=bool(results)):
            condition = reference.default_condition(model, tensor) if direction == "decode" else ()
            y = getattr(model, direction)(tensor, *condition, return_dict=False)[0]
        y = y if torch.is_tensor(y) else y.mode()
        results.append(reference.from_torch(y if direction == "encode" else reference.our_pixels(model, y)))
    del model, tensor, y
    torch.cuda.empty_cache()
    return results


def ours(vae, direction, x, implementation):
    y = getattr(vae, direction)(x, implementation=implementation)
    return np.asarray(y.mean if direction == "encode" else y, np.float32)


def awkward_input(vae, direction):
    """No tile of any kernel divides an odd number of latent rows and columns."""
    rows, columns = (13, 21) if vae.space_ratio <= 16 else (7, 9)
    frames = (1 if vae.is_framewise else 1 + 4 * vae.time_ratio,) if vae.is_video else ()
    pixels = vae.padded_shape((1, *frames, rows * vae.space_ratio, columns * vae.space_ratio, vae.pixel_channels))
    if direction == "encode":
        return reference.random(*pixels)
    return np.random.default_rng(0).standard_normal(vae.latent_shape(pixels), np.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["decode", "encode"])
@pytest.mark.parametrize("name", reference.TINY)
def test_error_is_no_larger_than_diffusers_in_bfloat16(name, direction):
    implementations = applicable_back_ends()
    shallow = {"decoder_num_layers": 4} if name == "minimax-h3" else {}  # All 36 take 10 GB of the host's memory.
    model = reference.torch_model(reference.config(name, published=True) | shallow)
    vae = jaxvae.from_torch(model, dtype="bfloat16")
    x = awkward_input(vae, direction)
    truth, theirs = in_diffusers(model, direction, x)
    errors = {name: relative_error(ours(vae, direction, x, name), truth) for name in implementations}
    assert max(errors.values()) <= relative_error(theirs, truth), errors


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan2.1", "hunyuan-video"])
def test_float16_is_several_times_as_accurate_as_diffusers_in_bfloat16(name):
    implementations = applicable_back_ends()
    model = reference.torch_model(reference.config(name, published=True))
    vae = jaxvae.from_torch(model, dtype="float16")
    z = awkward_input(vae, "decode")
    truth, theirs = in_diffusers(model, "decode", z)
    errors = {name: relative_error(ours(vae, "decode", z, name), truth) for name in implementations}
    assert 4 * max(errors.values()) <= relative_error(theirs, truth), errors


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan2.1", "flux.1"])
def test_float32_is_about_as_accurate_as_diffusers_in_float32(name):
    applicable_back_ends()
    model = reference.torch_model(reference.config(name, published=True))
    vae = jaxvae.from_torch(model)
    z = awkward_input(vae, "decode")
    truth, theirs = in_diffusers(model, "decode", z, "float32")
    error, their_error = relative_error(ours(vae, "decode", z, None), truth), relative_error(theirs, truth)
    print(f"{name} in float32: {error:.2e}; diffusers: {their_error:.2e}")
    assert error <= 1.15 * their_error


@functools.cache
def narrow_model(name, is_scaled):
    """Just wide enough for Winograd."""
    widths = {
        "wan2.1": {"base_dim": 64, "dim_mult": [1, 1], "temperal_downsample": [True], "num_res_blocks": 0},
        "cogvideox": {"block_out_channels": [64, 8, 8], "layers_per_block": 1},
    }
    vae = jaxvae.models.build(reference.config(name) | widths[name], dtype="float16", rngs=nnx.Rngs(0))
    vae.decoder.conv_out.kernel[...] *= 0.1  # A clamp would turn a rounding into a different gradient.
    return vae if is_scaled else reference.unscaled(vae)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "latents", "axes", "source", "is_scaled"),
    [
        ("wan2.1", (1, 3, 1, 2), None, Products, False),
        ("wan2.1", (1, 3, 3, 1), {"height": 2}, Rescaled, True),
        ("cogvideox", (1, 3, 2, 1), {"height": 2}, Affine, True),
    ],
)
def test_a_decoder_and_its_gradient_in_tritons_interpreter(
    in_triton, monkeypatch, name, latents, axes, source, is_scaled
):
    monkeypatch.setattr(_entry, "_target", lambda *_: interpreter.A100)
    monkeypatch.setattr(backward, "plan", lambda *_: None)  # A model's backward kernels take minutes to interpret.
    sources, run = set(), Choice.run

    def spy(choice, operands, *rest):
        sources.add((choice.back_end.name, type(operands.hints.source)))
        return run(choice, operands, *rest)

    monkeypatch.setattr(Choice, "run", spy)
    vae = narrow_model(name, is_scaled)
    z = reference.random(*latents, vae.latent_channels)

    def decode(**options):
        y, pull_back = jax.vjp(lambda z: vae.decode(z, **options), z)
        return np.float32(y), np.float32(pull_back(np.ones_like(y))[0])

    actual = decode(mesh=axes and reference.mesh(**axes))
    assert ("triton", source) in sources
    for a, b in zip(actual, decode(implementation="reference"), strict=True):
        assert relative_error(a, b) < 1e-2


@pytest.mark.slow
def test_scaled_float16_in_tritons_interpreter(in_triton, monkeypatch):
    monkeypatch.setattr(_entry, "_target", lambda *_: interpreter.A100)
    config = reference.config("sdxl")
    half, full = (jaxvae.models.build(config, dtype=dtype, rngs=nnx.Rngs(0)) for dtype in ("float16", "float32"))
    for vae in half, full:
        vae.decoder.conv_in.kernel[...] *= 1e3
        vae.decoder.up_blocks[0].upsamplers[0].conv.kernel[...] *= 1e3
    z = reference.random(2, 1, 2, half.latent_channels)
    assert relative_error(half.decode(z, implementation="triton"), full.decode(z, implementation="reference")) < 1e-2
