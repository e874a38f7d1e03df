"""Every layout of names leads to diffusers' own, and the VAE is found under any wrapper or prefix."""

import dataclasses

import pytest

from jaxvae.checkpoints._select import select_vae
from tests.checkpoints.layouts import TABLES, interpret_shapes, published_shapes, rows, unreadable

WAN = published_shapes("wan2.1", "original")


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def sources(checkpoint):
    return {name: tensor.name for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize("table", TABLES)
def test_each_original_tensor_gets_its_diffusers_name(table):
    checkpoint = interpret_shapes(published_shapes(table, "original"))
    assert sources(checkpoint) == {row.name: row.original_name for row in rows(table)}


@pytest.mark.parametrize("table", TABLES)
def test_diffusers_names_pass_through(table):
    checkpoint = interpret_shapes(published_shapes(table, "diffusers"))
    assert sources(checkpoint) == {row.name: row.name for row in rows(table)}


def test_legacy_attention_names():
    def legacy(name):
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            name = name.replace(new, old)
        return name

    checkpoint = interpret_shapes({legacy(row.name): row.shape for row in rows("sdxl")})
    assert sources(checkpoint) == {row.name: legacy(row.name) for row in rows("sdxl")}


@pytest.mark.parametrize("prefix", ["vae.", "first_stage_model.", "state_dict.module.", "model_state._orig_mod."])
@pytest.mark.parametrize("table", ["wan2.1", "ltx-2", "sdxl"])
def test_the_vae_is_picked_out_of_an_all_in_one_file(table, prefix):
    shapes = prefixed(prefix, published_shapes(table, "original"))
    shapes |= prefixed("audio_vae.", published_shapes("flux.1", "original"))
    shapes |= {"model.diffusion_model.blocks.0.weight": (8, 8), "text_encoders.t5.encoder.block.0.weight": (8, 8)}
    expected = {row.name: prefix + row.original_name for row in rows(table)}
    assert sources(interpret_shapes(shapes)) == expected


def test_leftovers_from_training_are_skipped():
    leftovers = ["loss.logvar", "model_ema.decay", "per_channel_statistics.mean-of-stds_over_std-of-means"]
    leftovers += ["per_channel_statistics.channel", "per_channel_statistics.mean-of-stds"]
    checkpoint = interpret_shapes(published_shapes("ltx-2", "original") | dict.fromkeys(leftovers, (128,)))
    assert sources(checkpoint) == {row.name: row.original_name for row in rows("ltx-2")}


def test_two_vaes_in_one_file_need_a_choice():
    shapes = prefixed("model.", WAN) | prefixed("ema.", WAN)
    with pytest.raises(ValueError, match=r"several VAEs, under 'ema.', 'model.'.*prefix="):
        interpret_shapes(shapes)
    assert interpret_shapes(shapes, prefix="ema").tensors["quant_conv.bias"].name == "ema.conv1.bias"
    with pytest.raises(ValueError, match="no VAE under prefix='other'"):
        interpret_shapes(shapes, prefix="other")


def test_a_tensor_in_two_layouts_at_once_is_refused():
    with pytest.raises(ValueError, match=r"quant_conv.bias twice, as 'conv1.bias' and 'quant_conv.bias'"):
        interpret_shapes(WAN | {"quant_conv.bias": (32,)})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", "a LoRA's weights"),
        ("lora_unet_down_blocks_0.alpha", "a LoRA's weights"),
        ("decoder.conv_in.lora_B.weight", "a LoRA's weights"),
        ("model.diffusion_model.input_blocks.0.0.weight", "a diffusion model's weights"),
        ("patch_embedding.weight", "a diffusion model's weights"),
        ("transformer_blocks.0.attn.to_q.weight", "a diffusion model's weights"),
        ("blocks.0.self_attn.q.weight", "a diffusion model's weights"),
        ("encoder.block.0.layer.0.SelfAttention.q.weight", "a text encoder's weights"),
        ("latents", "tensors such as latents"),
    ],
)
def test_other_models_are_named(name, cause):
    with pytest.raises(ValueError, match=f"model.file holds .*{cause}"):
        interpret_shapes({name: (4, 4)})


@pytest.mark.parametrize(
    ("table", "telltale", "cause"),
    [
        ("sdxl", "decoder.mid.block_1.time_stack.in_layers.0.weight", "Stable Video Diffusion"),
        ("sdxl", "quantize.embedding.weight", "vector-quantised"),
        ("ltx-video", "encoder.down_blocks.2.conv1.conv.weight", "LTX-Video 0.9.0"),
        ("ltx-video", "decoder.up_blocks.2.res_blocks.0.per_channel_scale1", "LTX-Video 0.9.1"),
    ],
)
def test_unsupported_variants_are_named(table, telltale, cause):
    with pytest.raises(ValueError, match=f"unsupported variant: .*{cause}"):
        interpret_shapes(published_shapes(table, "original") | {telltale: (4,)})


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_half_a_vae_is_refused(half):
    with pytest.raises(ValueError, match=f"its {half} is missing"):
        interpret_shapes({name: shape for name, shape in WAN.items() if not name.startswith(half)})


def test_quantised_weights_are_refused_in_the_vae_only():
    tensors = unreadable(prefixed("vae.", WAN) | {"model.weight": (4,)})
    tensors["model.weight"] = dataclasses.replace(tensors["model.weight"], dtype="F8_E4M3")
    assert select_vae(tensors, "file").keys() == WAN.keys()
    tensors["vae.conv1.bias"] = tensors["model.weight"]
    with pytest.raises(ValueError, match=r"quantised or integer weights: conv1.bias \(F8_E4M3\)"):
        select_vae(tensors, "file")


def test_a_vae_at_the_top_of_a_file_is_chosen_by_the_empty_prefix():
    shapes = WAN | prefixed("ema.", WAN) | prefixed("module.", WAN)
    with pytest.raises(ValueError, match=r"under '', 'ema.', 'module.'"):
        interpret_shapes(shapes)
    for prefix in ("", "ema.", "module."):
        assert interpret_shapes(shapes, prefix=prefix).tensors["quant_conv.bias"].name == f"{prefix}conv1.bias"


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module", "_checkpoint_wrapped_module._fsdp_wrapped_module"])
def test_wrappers_are_ignored_at_any_depth(wrapper):
    def wrapped(name):
        return f"vae.{wrapper}." + name.replace(".", f".{wrapper}.")

    checkpoint = interpret_shapes({wrapped(name): shape for name, shape in WAN.items()})
    assert sources(checkpoint) == {row.name: wrapped(row.original_name) for row in rows("wan2.1")}
