"""Configs are inferred from shapes, and what shapes cannot tell is never guessed."""

import json

import pytest

from tests.checkpoints.layouts import (
    MODELS,
    diffusers_skeleton,
    interpret_shapes,
    narrow_config,
    narrow_weights,
    published_config,
    published_shapes,
    rows,
)

# They steer diffusers' tiling only, or nothing at all.
IRRELEVANT = ("sample_size", "clip_output")


def in_full(config):
    """The config as diffusers completes it."""
    import inspect

    import diffusers

    signature = inspect.signature(getattr(diffusers, config["_class_name"]).__init__)
    assert set(config) - set(signature.parameters) <= {
        "_class_name",
        "_diffusers_version",
        "_look_alikes",
        "clip_output",
    }
    fields = {name: config.get(name, p.default) for name, p in list(signature.parameters.items())[1:]}
    if "decoder_base_dim" in fields:
        fields["decoder_base_dim"] = fields["decoder_base_dim"] or fields["base_dim"]
    fields = {name: value for name, value in fields.items() if name not in IRRELEVANT}
    return json.loads(json.dumps(fields | {"_class_name": config["_class_name"]}))


def family_of(model):
    return "cogvideox-5b" if model == "cogvideox" else model


def shapes_of(config):
    return {name: tuple(tensor.shape) for name, tensor in diffusers_skeleton(config).state_dict().items()}


def ltx_metadata(**fields):
    upsampler = ["compress_all", {"residual": True, "multiplier": 2}]
    vae = {"_class_name": "CausalVideoAutoencoder", "dims": 3, "norm_layer": "pixel_norm", "causal_decoder": False}
    vae["decoder_blocks"] = [["res_x", {"num_layers": 5}], *[upsampler, ["res_x", {"num_layers": 5}]] * 3]
    return {"config": json.dumps({"transformer": {}, "vae": vae | fields})}


@pytest.mark.parametrize("layout", ["diffusers", "original"])
@pytest.mark.parametrize("model", MODELS)
def test_the_published_config_is_inferred(model, layout):
    config = interpret_shapes(published_shapes(model, layout), family=family_of(model)).config
    assert in_full(config) == in_full(published_config(model))


@pytest.mark.parametrize("model", ["wan2.1", "wan2.2", "hunyuan-video", "hunyuan-video-1.5", "ltx-video", "ltx-2"])
def test_these_need_no_family(model):
    assert in_full(interpret_shapes(published_shapes(model, "original")).config) == in_full(published_config(model))


@pytest.mark.parametrize("model", MODELS)
def test_other_widths_are_inferred(model):
    shapes = {name: weight.shape for name, weight in narrow_weights(model).items()}
    expected = narrow_config(model) | ({"scaling_factor": None} if model == "hunyuan-video-1.5" else {})
    assert in_full(interpret_shapes(shapes, family=family_of(model)).config) == in_full(expected)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("wan2.1", {"dim_mult": [1, 3], "num_res_blocks": 1, "temperal_downsample": [True], "decoder_base_dim": 8}),
        ("wan2.1", {"attn_scales": [1.0, 0.125], "num_res_blocks": 2}),
        ("wan2.2", {"dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, False]}),
        ("sdxl", {"layers_per_block": 1, "mid_block_add_attention": False, "use_quant_conv": False}),
        ("hunyuan-video-1.5", {"temporal_compression_ratio": 2, "layers_per_block": 1}),
        ("ltx-2", {"decoder_layers_per_block": [1, 2, 3, 1], "layers_per_block": [2, 1, 1, 3, 1]}),
    ],
)
def test_other_depths_are_inferred(model, changes):
    config = interpret_shapes(shapes_of(narrow_config(model) | changes)).config
    assert {name: config[name] for name in changes} == changes


def test_the_authors_wan_names_follow_the_depth():
    def without_a_block(name):
        """The decoder's flat numbering with the second block of each stage taken out."""
        if not name.startswith("decoder.upsamples."):
            return name
        _, _, index, rest = name.split(".", 3)
        stage, place = divmod(int(index), 4)
        return None if place == 1 else f"decoder.upsamples.{3 * stage + max(place - 1, 0)}.{rest}"

    shapes = {without_a_block(row.original_name): row.shape for row in rows("wan2.1")}
    del shapes[None]
    tensors = interpret_shapes(shapes).tensors
    assert tensors["decoder.up_blocks.1.resnets.1.conv1.bias"].name == "decoder.upsamples.4.residual.2.bias"
    assert tensors["decoder.up_blocks.2.upsamplers.0.resample.1.bias"].name == "decoder.upsamples.8.resample.1.bias"


@pytest.mark.parametrize("model", ["sdxl", "flux.1", "cogvideox"])
def test_a_scaling_that_shapes_do_not_tell_is_left_open(model):
    assert interpret_shapes(published_shapes(model, "original")).config["scaling_factor"] is None


def test_published_statistics_are_not_applied_to_another_latent_space():
    config = interpret_shapes(shapes_of(narrow_config("wan2.1") | {"z_dim": 4})).config
    assert (config["z_dim"], config["latents_mean"], config["latents_std"]) == (4, None, None)


@pytest.mark.parametrize(
    ("model", "family", "scaling"),
    [("sdxl", "sd1.5", 0.18215), ("flux.1", "sd3", 1.5305), ("cogvideox", "cogvideox-2b", 1.15258426)],
)
def test_family_settles_the_scaling(model, family, scaling):
    assert interpret_shapes(published_shapes(model, "original"), family=family).config["scaling_factor"] == scaling


@pytest.mark.parametrize(
    ("model", "neighbours", "scaling"),
    [
        ("sdxl", ["conditioner.embedders.1.model.ln_final.weight"], 0.13025),
        ("sdxl", ["conditioner.embedders.1.model.ln_final.weight", "edm_mean"], None),
        ("sdxl", ["cond_stage_model.transformer.weight"], 0.18215),
        ("flux.1", ["model.diffusion_model.double_blocks.0.weight"], 0.3611),
        ("flux.1", ["model.diffusion_model.joint_blocks.0.weight"], 1.5305),
        ("flux.1", ["model.diffusion_model.cap_embedder.0.weight"], 0.3611),
        ("sdxl", ["conditioner.embedders.0.model.ln_final.weight"], None),
        ("flux.1", ["cond_stage_model.transformer.weight"], None),
    ],
)
def test_an_all_in_one_file_tells_its_release(model, neighbours, scaling):
    shapes = {f"first_stage_model.{name}": shape for name, shape in published_shapes(model, "original").items()}
    assert interpret_shapes(shapes | dict.fromkeys(neighbours, (4,))).config["scaling_factor"] == scaling


@pytest.mark.parametrize(("width", "scaling"), [(1024, 0.18215), (1280, 0.13025), (7, None)])
def test_the_unet_tells_sd_turbo_from_sdxls_refiner(width, scaling):
    shapes = {f"first_stage_model.{name}": shape for name, shape in published_shapes("sdxl", "original").items()}
    shapes["conditioner.embedders.0.model.ln_final.weight"] = (width,)
    shapes["model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight"] = (640, width)
    assert interpret_shapes(shapes).config["scaling_factor"] == scaling


@pytest.mark.parametrize(
    ("model", "neighbour", "class_name"),
    [
        ("ltx-video", "audio_vae.per_channel_statistics.mean-of-means", "AutoencoderKLLTX2Video"),
        ("ltx-video", "model.diffusion_model.audio_patchify_proj.weight", "AutoencoderKLLTX2Video"),
        ("ltx-2", "model.diffusion_model.patchify_proj.weight", "AutoencoderKLLTXVideo"),
        ("wan2.1", "model.diffusion_model.txt_norm.weight", "AutoencoderKLQwenImage"),
    ],
)
def test_the_rest_of_a_file_tells_look_alikes_apart(model, neighbour, class_name):
    shapes = {f"vae.{name}": shape for name, shape in published_shapes(model, "original").items()} | {neighbour: (4,)}
    assert interpret_shapes(shapes).config["_class_name"] == class_name
    assert interpret_shapes(shapes, family=model).config["_class_name"] == published_config(model)["_class_name"]


def test_a_release_takes_the_callers_scaling_as_its_error_offers():
    shapes, stated = published_shapes("sdxl", "original"), published_config("sdxl")
    config = interpret_shapes(shapes, stated=stated, family="sd1.5", overrides={"scaling_factor": 0.5}).config
    assert config["scaling_factor"] == 0.5


def test_metadata_tells_the_release_unless_the_caller_does():
    shapes, metadata = published_shapes("flux.1", "original"), {"modelspec.architecture": "Flux.1-AE"}
    assert interpret_shapes(shapes, metadata=metadata).config["shift_factor"] == 0.1159
    assert interpret_shapes(shapes, metadata=metadata, family="sd3").config["shift_factor"] == 0.0609


@pytest.mark.parametrize(
    ("model", "family", "stated", "message"),
    [
        ("wan2.1", "wan2.2", False, "holds a wan2.1 VAE"),
        ("sdxl", "cogvideox-5b", False, "holds a autoencoder-kl VAE"),
        ("sdxl", "flux.1", False, "has 16 latent channels, but model.file has 4"),
        ("wan2.1", "qwen-image", True, "says AutoencoderKLWan"),
        ("sdxl", "sd1.5", True, "says 0.13025"),
    ],
)
def test_a_family_that_contradicts_the_checkpoint_is_refused(model, family, stated, message):
    with pytest.raises(ValueError, match=message):
        interpret_shapes(published_shapes(model, "original"), family=family, stated=stated and published_config(model))


def test_groups_are_asked_for_when_the_usual_number_cannot_be_right():
    shapes = shapes_of(published_config("sdxl") | {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4})
    with pytest.raises(ValueError, match=r"norm_num_groups cannot be inferred.*config="):
        interpret_shapes(shapes)
    assert interpret_shapes(shapes, overrides={"norm_num_groups": 4}).config["norm_num_groups"] == 4


def test_the_callers_fields_win_and_a_whole_config_replaces():
    shapes, stated = published_shapes("sdxl", "diffusers"), published_config("sdxl")
    assert interpret_shapes(shapes, stated=stated, overrides={"scaling_factor": 2}).config == stated | {
        "scaling_factor": 2
    }
    assert interpret_shapes(shapes, stated=stated | {"odd": 1}, overrides=stated).config == stated


def test_a_missing_tensor_that_inference_needs_is_named():
    shapes = published_shapes("wan2.1", "diffusers")
    del shapes["encoder.conv_in.weight"]
    with pytest.raises(ValueError, match=r"Missing: encoder.conv_in.weight"):
        interpret_shapes(shapes)


def test_ltx_23_needs_its_metadata():
    changes = {"upsample_type": ["spatiotemporal", "temporal", "spatial"], "upsample_residual": [False] * 3}
    expected = narrow_config("ltx-2") | changes | {"decoder_spatial_padding_mode": "zeros"}
    shapes = shapes_of(expected)
    with pytest.raises(ValueError, match=r"cannot be inferred.*LTX-2\.3"):
        interpret_shapes(shapes)
    blocks = [[f"compress_{kind}", {"multiplier": 2}] for kind in ("space", "time", "all")]
    metadata = ltx_metadata(spatial_padding_mode="zeros", decoder_blocks=blocks)
    assert in_full(interpret_shapes(shapes, metadata=metadata).config) == in_full(expected)


def test_ltx_video_090_needs_its_config():
    stated = {"_class_name": "AutoencoderKLLTXVideo"}  # diffusers' defaults are that version
    shapes = shapes_of(stated)
    checkpoint = interpret_shapes(shapes, stated=stated)
    assert (checkpoint.config, checkpoint.tensors.keys()) == (stated, shapes.keys())
    with pytest.raises(ValueError, match=r"LTX-Video 0\.9\.0.*config="):
        interpret_shapes(shapes)


@pytest.mark.parametrize("model", ["ltx-video", "ltx-2"])
def test_ltx_metadata_of_the_published_model_changes_nothing(model):
    metadata = ltx_metadata(spatial_padding_mode="zeros") if model == "ltx-video" else ltx_metadata()
    config = interpret_shapes(published_shapes(model, "original"), metadata=metadata).config
    assert in_full(config) == in_full(published_config(model))


def test_ltx_metadata_gives_what_shapes_do_not():
    blocks = [["compress_all", {}], ["compress_all", {"residual": True}], ["compress_all", {"residual": True}]]
    metadata = ltx_metadata(causal_decoder=True, spatial_padding_mode="zeros", decoder_blocks=blocks)
    config = interpret_shapes(published_shapes("ltx-2", "original"), metadata=metadata).config
    assert config["decoder_causal"] is True
    assert config["decoder_spatial_padding_mode"] == "zeros"
    assert config["upsample_residual"] == [False, True, True]


def test_ltx_video_that_pads_by_reflection_gets_the_class_that_can():
    shapes = published_shapes("ltx-video", "original")
    config = interpret_shapes(shapes, metadata=ltx_metadata(spatial_padding_mode="reflect")).config
    assert config["encoder_spatial_padding_mode"] == config["decoder_spatial_padding_mode"] == "reflect"
    assert shapes_of(config) == published_shapes("ltx-video", "diffusers")


@pytest.mark.parametrize("field", [{"norm_layer": "group_norm"}, {"new_trick": 1}, {"decoder_blocks": 3}])
def test_ltx_metadata_that_is_not_understood_is_refused(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        interpret_shapes(published_shapes("ltx-2", "original"), metadata=ltx_metadata(**field))


@pytest.mark.parametrize(
    ("model", "stated"),
    [
        ("hunyuan-video", {"_class_name": "AutoencoderKLCausal3D", "time_compression_ratio": 4}),
        ("hunyuan-video", {"_class_name": "AutoencoderKLCausal3D", "up_block_types": ["UpDecoderBlockCausal3D"] * 4}),
        ("hunyuan-video-1.5", {"_class_name": "AutoencoderKLConv3D", "ffactor_spatial": 16, "shift_factor": None}),
    ],
)
def test_the_hunyuan_authors_configs_are_translated(model, stated):
    shapes, stated = published_shapes(model, "original"), stated | {"sample_tsize": 64, "scaling_factor": 0.5}
    expected = published_config(model) | {"scaling_factor": 0.5}
    assert in_full(interpret_shapes(shapes, stated=stated).config) == in_full(expected)
    assert interpret_shapes(shapes, stated=stated | {"new_trick": 1}).config["new_trick"] == 1
