"""Configs that diffusers builds and runs, beyond the published ones, give its result."""

import numpy as np
import pytest
from safetensors.torch import save_file

import jaxvae
from tests import reference
from tests.checkpoints.layouts import diffusers_skeleton, interpret_shapes
from tests.reference import assert_exact, random


def hunyuan(widths, **fields):
    blocks = {f"{way}_block_types": [f"HunyuanVideo{way.title()}Block3D"] * len(widths) for way in ("down", "up")}
    return "hunyuan-video", {**blocks, "block_out_channels": widths, "spatial_compression_ratio": 8, **fields}


def slow(*case, id):
    return pytest.param(*case, id=id, marks=pytest.mark.slow)


UNMATCHED = {"block_out_channels": [16, 16], "downsample_match_channel": False, "upsample_match_channel": False}
ATTENDING = {
    "down_block_types": ["AttnDownEncoderBlock2D", "DownEncoderBlock2D"],
    "up_block_types": ["UpDecoderBlock2D", "AttnUpDecoderBlock2D"],
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("hunyuan-video-1.5", UNMATCHED, id="diffusers' test of HunyuanVideo 1.5"),
        pytest.param(*hunyuan([4, 8], mid_block_add_attention=False), id="diffusers' test of Kandinsky 5"),
        slow("sdxl", {**ATTENDING, "in_channels": 1, "out_channels": 4, "act_fn": "gelu"}, id="odd image model"),
        slow(*hunyuan([4, 8, 8], act_fn="mish"), id="a last stage that resamples"),
        slow(*hunyuan([4, 4, 4, 4], spatial_compression_ratio=2), id="stages that resample time alone"),
        slow("wan2.1", {"out_channels": 12, "temperal_downsample": [True, False, True]}, id="an upscaling decoder"),
        slow("ltx-2", {"in_channels": 4, "out_channels": 1}, id="other channels"),
        slow("cogvideox", {"norm_eps": 0.1, "act_fn": "swish", "out_channels": 4}, id="another epsilon"),
    ],
)
def test_parity(name, changes):
    model = reference.torch_model(reference.config(name) | changes)
    vae = jaxvae.from_torch(model)
    x = random(
        1, *[1 + 2 * vae.time_ratio] * vae.is_video, 2 * vae.space_ratio, 3 * vae.space_ratio, vae.pixel_channels
    )
    z, _ = reference.torch_encode(model, x)
    assert_exact(vae.encode(x).mean, z)
    expected = reference.torch_decode(model, z)
    assert_exact(vae.decode(z), expected)
    assert (vae.latent_shape(x.shape), vae.pixel_shape(z.shape)) == (z.shape, expected.shape)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("hunyuan-video-1.5", UNMATCHED | {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2}),
        ("sdxl", ATTENDING | {"block_out_channels": [32, 64], "out_channels": 4}),
        ("wan2.1", {"out_channels": 12}),
        ("wan2.2", {"in_channels": 16, "out_channels": 16, "patch_size": 2}),
        ("ltx-2", {"in_channels": 4, "out_channels": 4, "patch_size": 4}),
    ],
)
def test_they_are_inferred_from_shapes(name, changes):
    tensors = diffusers_skeleton(reference.config(name) | changes).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    given = {"upsample_residual": [True] * 2} if name == "ltx-2" else {}
    config = interpret_shapes(shapes, overrides=given).config
    assert {name: config[name] for name in changes} == changes


def test_weights_that_overflow_float16(tmp_path):
    weights = {name: tensor.clone() for name, tensor in reference.tiny("wan2.1")[0].state_dict().items()}
    weights["decoder.conv_in.bias"][1] = -70_000
    save_file(weights, tmp_path / "vae.safetensors")
    with pytest.raises(ValueError, match=r"decoder\.conv_in\.bias holds a value of size 70000.*bfloat16"):
        jaxvae.load(tmp_path / "vae.safetensors", dtype="float16")
    for numerics in {"dtype": "bfloat16"}, {"dtype": "float16", "param_dtype": "float32"}:
        assert np.isfinite(jaxvae.load(tmp_path / "vae.safetensors", **numerics).decoder.conv_in.bias[...]).all()


def test_a_transformers_weights_must_fit_float16_however_they_are_stored():
    model = reference.torch_model(reference.config("minimax-h3"))
    next(model.decoder.proj_out.parameters()).view(-1)[0] = 70_000
    with pytest.raises(ValueError, match=r"holds a value of size 70000.*bfloat16"):
        jaxvae.from_torch(model, dtype="float16", param_dtype="float32")
