"""Models whose tensors have the same names and shapes are told apart, or the caller is asked."""

import json

import pytest

from jaxvae.checkpoints import Contents
from jaxvae.checkpoints._read import interpret
from jaxvae.checkpoints._sources import OpenedCheckpoint
from jaxvae.families import abstract_model
from jaxvae.models import Tiles
from jaxvae.video import LatentWriter
from tests import taehv_samples
from tests.checkpoints.layouts import narrow_weights, published_config, published_shapes, unreadable

WAN = published_shapes("wan2.1", "original")
TAEHV = taehv_samples.shapes("taew2_1")


def model_in(filename, shapes, recorded=None, stated=None, **options):
    metadata = {"jaxvae_config": json.dumps(recorded)} if recorded else {}
    located = OpenedCheckpoint(Contents(unreadable(shapes), metadata), stated or {}, f"wan/{filename}")
    return abstract_model(interpret(located, **options).config)


@pytest.mark.parametrize(
    ("filename", "family", "expected", "look_alikes"),
    [
        ("Wan2.1_VAE.pth", None, "wan2.1", None),
        ("qwen_image_vae.safetensors", None, "qwen-image", None),
        ("swans.safetensors", None, "wan2.1", ("qwen-image",)),
        ("wan_vae_for_Qwen.safetensors", None, "wan2.1", ("qwen-image",)),
        ("vae.safetensors", "wan2.1", "wan2.1", None),
        ("Wan2.1_VAE.pth", "qwen-image", "qwen-image", None),
    ],
)
def test_wan_or_qwen_image(filename, family, expected, look_alikes):
    vae = model_in(filename, WAN, family=family)
    assert (vae.family, vae.config.get("_look_alikes")) == (expected, look_alikes)
    assert list(vae.config.latents_std) == published_config("wan2.1")["latents_std"]


@pytest.mark.parametrize("family", ["wan2.1", "qwen-image"])
def test_a_saved_guess_can_still_be_settled(family):
    saved = json.loads(json.dumps(dict(model_in("vae.pth", WAN).config)))
    assert model_in("folder", WAN, stated=saved).config["_look_alikes"] == ("qwen-image",)
    vae = model_in("folder", WAN, stated=saved, family=family)
    assert vae.family == family and "_look_alikes" not in vae.config


def test_a_name_that_contradicts_the_metadata_is_asked_about_and_the_scaling_is_kept():
    recorded = published_config("wan2.1") | {"latents_std": [2.0] * 16}
    with pytest.raises(ValueError, match=r"family='wan2\.1' or family='qwen-image'"):
        model_in("qwen_image_vae.safetensors", WAN, recorded)
    for family in ("wan2.1", "qwen-image"):
        vae = model_in("qwen_image_vae.safetensors", WAN, recorded, family=family)
        assert (vae.family, vae.config.latents_std) == (family, (2.0,) * 16)


@pytest.mark.parametrize(
    ("filename", "family", "expected"),
    [
        ("taew2_1.pth", None, "taehv"),
        ("TAEHV (1).safetensors", None, "taehv"),
        ("lighttaew2_1.safetensors", None, "lighttae"),
        ("preview.pth", "taehv", "taehv"),
        ("preview.pth", "lighttae", "lighttae"),
    ],
)
def test_taehv_or_lighttae(filename, family, expected):
    assert model_in(filename, TAEHV, family=family).family == expected


@pytest.mark.parametrize("half", ["", "encoder", "decoder"])
def test_a_renamed_tiny_model_is_asked_about(half):
    with pytest.raises(ValueError, match="family='taehv' or family='taecvx' or family='lighttae'"):
        model_in("preview.pth", {name: shape for name, shape in TAEHV.items() if name.startswith(half)})


@pytest.mark.parametrize("case", ["taeltx_2", "taew2_2_super"])
def test_shapes_that_no_lighttae_has_need_no_name_but_may_not_contradict_one(case):
    assert model_in("preview.pth", taehv_samples.shapes(case)).family == "taehv"
    with pytest.raises(ValueError, match="family='taehv'"):
        model_in("lighttae_new.pth", taehv_samples.shapes(case))


@pytest.mark.parametrize("model", ["wan2.1", "wan2.2", "hunyuan-video"])
def test_an_encoder_of_other_widths_gets_the_published_scaling_only_on_request(model):
    shapes = {name: weight.shape for name, weight in narrow_weights(model).items()}
    vae = model_in("wan.pth", shapes)
    z = taehv_samples.uniform("z", (1, 1, 1, 1, vae.latent_channels))
    with pytest.raises(ValueError, match=f"family='{model}'"):
        vae.normalize(z)
    assert (
        model_in("wan.pth", shapes, family=model).normalize(z) == abstract_model(published_config(model)).normalize(z)
    ).all()


@pytest.mark.parametrize(
    ("model", "family", "tiles"),
    [
        ("sdxl", "sdxl", Tiles(1024)),
        ("sdxl", "sd1.5", Tiles(512)),
        ("flux.1", "flux.1", Tiles(1024)),
        ("sdxl", None, None),
    ],
)
def test_a_bare_file_has_its_releases_tiles_or_none(model, family, tiles):
    vae = model_in("vae.safetensors", published_shapes(model, "original"), family=family)
    assert vae.tiles == tiles
    if tiles is None:
        with pytest.raises(ValueError, match="Give their size"):
            vae.decode(taehv_samples.uniform("z", (1, 8, 8, 4)), tiles=True)


def test_a_release_leaves_the_tiles_that_a_config_states():
    stated = published_config("sdxl") | {"sample_size": 256}
    assert model_in("folder", published_shapes("sdxl", "diffusers"), stated=stated, family="sdxl").tiles == Tiles(256)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("wan2.1", {"clip_output": False}),
        ("cogvideox", {"shift_factor": 0.1}),
        ("sdxl", {"latents_mean": [1.0] * 4}),
        ("sdxl", {"shift_factor": 0.1, "latents_mean": [1.0] * 4, "latents_std": [1.0] * 4}),
    ],
)
def test_a_field_that_has_no_effect_is_refused(model, overrides):
    with pytest.raises(ValueError, match=f"{next(iter(overrides))}, which has no effect"):
        model_in("vae.pth", published_shapes(model, "original"), overrides=overrides)


def test_musubi_tuners_files_are_not_named_after_a_guess():
    with pytest.raises(ValueError, match=r"--family wan2\.1 or --family qwen-image"):
        LatentWriter(model_in("vae.safetensors", WAN), "musubi")
    assert LatentWriter(model_in("qwen_image_vae.safetensors", WAN), "musubi").vae.family == "qwen-image"
