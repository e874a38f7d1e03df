"""DC-AE against diffusers, in the form that Sana has and in the one with batch norms and pixel shuffles."""

import copy
import functools
import re

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_autoencoder_dc_checkpoint_to_diffusers
from safetensors.torch import save_file

import jaxvae
from jaxvae.checkpoints import load_state_dict, state_dict
from jaxvae.diffusers import PipelineVAE
from jaxvae.models import Tiles
from tests import reference
from tests.families import checks
from tests.parallel.helpers import collectives
from tests.reference import assert_exact, mesh, random, tiny

NAME = "dc-ae"
slow = pytest.mark.slow


@functools.cache
def shuffling():
    """As the models for ImageNet: no blocks at the pixels' size, and one scale of attention."""
    halves = {
        "block_out_channels": [4, 8, 32],
        "block_types": ["ResBlock", "ResBlock", "EfficientViTBlock"],
        "layers_per_block": [0, 2, 1],
        "qkv_multiscales": [[], [], []],
    }
    return checks.variant(
        NAME,
        **reference.both_halves(**halves),
        attention_head_dim=32,
        downsample_block_type="pixel_unshuffle",
        upsample_block_type="pixel_shuffle",
        decoder_norm_types=["rms_norm", "batch_norm", "rms_norm"],
        decoder_act_fns=["silu", "relu", "silu"],
    )


def test_one_device():
    checks.check_both_ways(*tiny(NAME), (2, 5, 4))


def test_uneven_mesh():
    checks.check_both_ways(*tiny(NAME), (2, 5, 3), mesh=mesh(height=3, width=2))


@slow
def test_batch_norms_and_shuffles_where_diffusers_forms_the_scores():
    checks.check_both_ways(*shuffling(), (2, 3, 4))


@slow
def test_batch_norms_and_shuffles_on_an_uneven_mesh():
    checks.check_both_ways(*shuffling(), (3, 7, 5), mesh=mesh(batch=2, height=3))


@slow
def test_without_shortcuts_and_with_two_scales():
    fields = reference.both_halves(qkv_multiscales=[[], [3, 5]])
    fields |= {"encoder_out_shortcut": False, "decoder_in_shortcut": False, "decoder_conv_act_fn": "silu"}
    checks.check_both_ways(*checks.variant(NAME, **fields, decoder_norm_types="batch_norm"), (2, 3, 4))


@slow
def test_attention_gathers_nothing():
    program = checks.compiled_decode(checks.abstract(NAME), (1, 32, 4), mesh=mesh(height=4))
    assert not collectives(program, "all-gather")
    assert collectives(program, "all-reduce")


@slow
def test_tiles():
    model, vae = tiny(NAME)
    model = copy.deepcopy(model)
    model.enable_tiling(8, 8, 6, 6)
    checks.check_both_ways(model, vae, (1, 7, 3), tiles=Tiles(8, 6))


@slow
def test_gradients_on_an_uneven_mesh():
    checks.check_gradients(*tiny(NAME), (2, 5, 3), mesh=mesh(height=2))


@slow
def test_bfloat16():
    checks.check_bfloat16(NAME, (1, 6, 8), **reference.both_halves(block_out_channels=[32, 64]))


@slow
def test_pipelines_get_a_latent():
    model, vae = tiny(NAME)
    x, adapter = reference.to_torch(random(2, 10, 8, 3)), PipelineVAE(vae)
    z = model.encode(x).latent
    assert_exact(adapter.encode(x).latent, z)
    assert_exact(adapter.decode(z, return_dict=False)[0], model.decode(z).sample)
    jaxvae.testing.assert_parity(vae, model, random(2, 10, 8, 3))


def as_its_authors_save_it(model):
    """diffusers' own converter vouches for the result."""
    wrapped = "conv.conv" if model.config.downsample_block_type == "pixel_unshuffle" else "conv"
    rules = {
        r"^encoder\.conv_in": "encoder.project_in.conv",
        r"^encoder\.conv_out": "encoder.project_out.main.op_list.0.conv",
        r"^decoder\.conv_in": "decoder.project_in.main.conv",
        r"^decoder\.norm_out": "decoder.project_out.op_list.0",
        r"^decoder\.conv_out": "decoder.project_out.op_list.2.conv",
        r"(down_blocks\.\d\.\d)\.conv\.": rf"\1.main.{wrapped}.",
        r"(up_blocks\.\d\.\d)\.conv\.": r"\1.main.conv.conv.",
        r"(\d)\.(conv\d)\.": r"\1.main.\2.conv.",
        r"(\d)\.norm\.": r"\1.main.conv2.norm.",
        r"attn\.to_q\.": "context_module.main.qkv.conv.",
        r"attn\.to_qkv_multiscale\.0\.proj_in": "context_module.main.aggreg.0.0",
        r"attn\.to_qkv_multiscale\.0\.proj_out": "context_module.main.aggreg.0.1",
        r"attn\.to_out": "context_module.main.proj.conv",
        r"attn\.norm_out": "context_module.main.proj.norm",
        r"conv_out\.conv_(\w+)": r"local_module.main.\1_conv.conv",
        r"conv_out\.norm": "local_module.main.point_conv.norm",
        r"(?:down|up)_blocks\.(\d)": r"stages.\1.op_list",
    }
    theirs, tensors = model.state_dict(), {}
    for name, tensor in theirs.items():
        if ".to_q." in name:
            tensor = torch.cat([theirs[name.replace("to_q", f"to_{role}")] for role in "qkv"])
        if not re.search(r"\.to_[kv]\.", name):
            new_name = functools.reduce(lambda name, rule: re.sub(*rule, name), rules.items(), name)
            tensors[new_name] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    torch.testing.assert_close(convert_autoencoder_dc_checkpoint_to_diffusers(dict(tensors)), dict(theirs))
    return tensors


@pytest.mark.parametrize("is_sana", [True, False])
@pytest.mark.parametrize("layout", [as_its_authors_save_it, lambda model: model.state_dict()])
def test_a_single_file_needs_no_config(tmp_path, is_sana, layout):
    model, vae = tiny(NAME) if is_sana else shuffling()
    save_file(tensors := layout(model), tmp_path / "model.safetensors")
    loaded = jaxvae.load(tmp_path / "model.safetensors")
    np.testing.assert_equal(state_dict(loaded), state_dict(vae))
    per_stage = {"decoder_norm_types": ("rms_norm",) * 2, "decoder_act_fns": ("silu",) * 2} if is_sana else {}
    assert dict(loaded.config) == {**vae.config, **per_stage, "scaling_factor": None}

    load_state_dict(loaded, tensors)
    np.testing.assert_equal(state_dict(loaded, like=tensors), {name: t.numpy() for name, t in tensors.items()})


def test_only_sanas_file_says_how_latents_are_scaled(tmp_path):
    z = random(1, 2, 2, 32)
    for upsampling in ("interpolate", "pixel_shuffle"):
        fields = {"latent_channels": 32, "upsample_block_type": upsampling}
        fields |= reference.both_halves(block_out_channels=[8, 32])
        save_file(reference.torch_model(reference.config(NAME) | fields).state_dict(), tmp_path / f"{upsampling}.sft")
    assert_exact(jaxvae.load(tmp_path / "interpolate.sft").normalize(z), 0.41407 * z)
    with pytest.raises(ValueError, match="does not say how its latents are scaled"):
        jaxvae.load(tmp_path / "pixel_shuffle.sft").normalize(z)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("decoder_norm_types", "layer_norm"),
        ("decoder_act_fns", ["silu"]),
        ("encoder_block_types", "EViTS5_GLU"),
        ("encoder_layers_per_block", [1, 0]),
        ("decoder_qkv_multiscales", [[], [4]]),
        ("decoder_block_out_channels", [8]),
    ],
)
def test_unsupported_value_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        checks.abstract(NAME, **{field: value})


@slow
def test_every_published_layer_at_a_fraction_of_its_width():
    checks.check_both_ways(*checks.narrow_published(NAME), (1, 3, 4))
