"""`convert` keeps all that a config holds, writes only what works in the other tool, and replaces only a VAE."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxvae
from jaxvae.checkpoints import check_single_file, export_tensors, loads_in_comfyui
from jaxvae.cli import main
from jaxvae.families import abstract_model
from jaxvae.families.tiny.checkpoints import LIGHTTAE_RELEASES
from tests import reference, taehv_samples
from tests.checkpoints import layouts


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its facts, or its error after checking that no file changed."""
    monkeypatch.chdir(tmp_path)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def convert(*arguments):
        before, status = files(), main(["convert", *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert not status or files() == before
        return printed.err if status else json.loads(printed.out)

    return convert


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("wan2.1", {}),
        ("qwen-image", {}),
        ("sdxl", {"sample_size": 48, "scaling_factor": 0.4, "shift_factor": 0.2, "force_upcast": False}),
        ("flux.2", {"sample_size": 48, "batch_norm_eps": 1e-5}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("wan2.2", "ltx-video", "ltx-2")),
        *(
            pytest.param(name, {"scaling_factor": 0.4}, marks=pytest.mark.slow)
            for name in ("hunyuan-video", "hunyuan-video-1.5")
        ),
    ],
)
def test_the_whole_config_survives_a_single_file(convert, name, fields):
    jaxvae.save(reference.tiny(name)[1], "m")
    Path("fields.json").write_text(json.dumps(fields))
    assert convert("m", "vae.safetensors", "--config", "fields.json")["comfyui"] is False
    assert convert("vae.safetensors", "back")["family"] == reference.tiny(name)[1].family
    before = jaxvae.load("m", config=fields)
    for after in map(jaxvae.load, ("vae.safetensors", "back")):
        assert (after.config, after.tiles) == (before.config, before.tiles)
        layouts.assert_same_tensors(dict(export_tensors(after)), dict(export_tensors(before)))


def test_a_folder_for_diffusers_needs_the_scaling_but_save_keeps_it_unknown(convert):
    save_file(layouts.in_original_layout("sdxl", layouts.narrow_weights("sdxl")), "vae.safetensors")
    assert "sdxl" in convert("vae.safetensors", "unknown")
    convert("vae.safetensors", "known", "--family", "sdxl")
    theirs = diffusers.AutoencoderKL.from_pretrained("known")
    assert (theirs.config.scaling_factor, theirs.tile_sample_min_size) == (0.13025, 1024)

    jaxvae.save(jaxvae.load("vae.safetensors"), "unknown")
    assert diffusers.AutoencoderKL.from_pretrained("unknown").config.scaling_factor is None
    assert (jaxvae.load("unknown").tiles, jaxvae.load("unknown", family="sdxl").tiles.size) == (None, (1024, 1024))


@pytest.mark.slow
def test_a_tiny_model_gets_the_dtype_by_which_comfyui_knows_it(convert):
    source = taehv_samples.write_checkpoint("taew2_1", Path())
    assert "Choose float16" in convert(source, "taehv.safetensors", "--dtype", "float32")
    assert convert(source, "taehv.safetensors")["comfyui"]
    assert {tensor.dtype.name for tensor in load_file("taehv.safetensors").values()} == {"float16"}
    assert "Choose float32 or" in convert(source, "light.safetensors", "--family", "lighttae", "--dtype", "float16")
    assert convert(source, "light.safetensors", "--family", "lighttae")["dtype"] == "float32"
    assert jaxvae.load("light.safetensors").family == "lighttae"


def tiny(channels, patch, class_name="TAEHV", **fields):
    light = LIGHTTAE_RELEASES[channels, patch] if class_name == "LightTAE" else {}
    return {"_class_name": class_name, "latent_channels": channels, "patch_size": patch, **light, **fields}


def published(name, **fields):
    return reference.config(name, published=True) | fields


@pytest.mark.parametrize(
    ("config", "filename", "message"),
    [
        (tiny(16, 1), "taew2_1", "wrong for Wan's"),
        (tiny(16, 1, even_clips_keep_start=True), "taehv", "CogVideoX's"),
        (tiny(32, 2), "taehv1_5", "32 latent channels as LightTAE"),
        (tiny(48, 2), "taew2_2", "48 latent channels as LightTAE"),
        (tiny(32, 2, "LightTAE", act_fn="relu"), "light", "act_fn='leaky_relu', not 'relu'"),
        (tiny(16, 1, encoder_time_factors=[]), "taehv", "encoder_time_factors"),
        (published("sdxl", act_fn="relu"), "vae", "act_fn='silu', not 'relu'"),
        (published("sdxl", norm_num_groups=16), "vae", "norm_num_groups=32, not 16"),
        (published("flux.2", batch_norm_eps=1e-5), "vae", "batch_norm_eps"),
        (published("wan2.1", num_res_blocks=1), "vae", "num_res_blocks=2, not 1"),
        (published("ltx-2", scaling_factor=0.5), "vae", "scaling_factor=1.0, not 0.5"),
    ],
)
def test_what_comfyui_would_run_wrongly_is_refused(tmp_path, config, filename, message):
    vae = abstract_model(config, dtype="float16")
    with pytest.raises(ValueError, match=f"ComfyUI would run.*{message}"):
        check_single_file(vae, tmp_path / f"{filename}.safetensors", overwrite=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        *(published(name) for name in (*layouts.MODELS, "flux.2", "flux.2-small-decoder") if name != "cogvideox"),
        *(tiny(*shape, "LightTAE") for shape in LIGHTTAE_RELEASES),
        tiny(128, 4, encoder_time_factors=[2] * 3, decoder_time_factors=[2] * 3),
        tiny(24, 2, "TAEH3"),
    ],
)
def test_the_published_models_are_written_for_comfyui(tmp_path, config):
    vae = abstract_model(config)
    check_single_file(vae, tmp_path / "vae.safetensors", overwrite=False)
    assert loads_in_comfyui(vae)


def test_a_single_file_replaces_only_a_vae_and_only_on_request(convert):
    convert("demo", "vae.safetensors")
    assert "--overwrite" in convert("demo", "vae.safetensors")
    assert convert("demo", "vae.safetensors", "--overwrite", "--dtype", "bfloat16")["dtype"] == "bfloat16"

    weights, one = layouts.narrow_weights("wan2.1"), np.ones(1, np.float32)
    others = {
        "latents": {"latent_tensor": one},
        "all-in-one": {f"vae.{name}": value for name, value in weights.items()} | {"blocks.0.weight": one},
        "unprefixed": weights | {"model.diffusion_model.blocks.0.weight": one},
    }
    for name, tensors in others.items():
        save_file(tensors, f"{name}.safetensors")
        assert "something other than one VAE" in convert("demo", f"{name}.safetensors", "--overwrite")


@pytest.mark.parametrize("name", ["vae.pth", "vae.CKPT"])
def test_no_folder_is_named_like_a_file(convert, name):
    assert "named like a weights file" in convert("demo", name)
