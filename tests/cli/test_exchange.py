"""Latents and weights, to and from other tools."""

import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxvae
from jaxvae.families import family_of
from jaxvae.video import Clip, ForeignLatents, LatentHeader, LatentWriter, VideoReader, check_output, write_video
from tests.checkpoints import layouts
from tests.cli.test_coding import assert_rounded, in_one_call, read
from tests.planning.models import abstract_model, random_model
from tests.reference import assert_exact
from tests.video.clips import moving_pattern
from tests.video.test_latents import CLIP

# Three frames of four channels, so that only `SQUARE` leaves it open which axis is which.
RAW = np.random.default_rng(0).standard_normal((1, 3, 2, 6, 4), np.float32)
SQUARE = np.random.default_rng(1).standard_normal((1, 4, 2, 6, 4), np.float32)


def first(z):
    return np.ascontiguousarray(np.moveaxis(z, -1, 1))


def normalized(z):
    z = np.asarray(z)
    scaled = np.asarray(random_model("wan2.1").normalize(z))
    assert np.abs(scaled - z).max() > 0.1
    return scaled


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def write(vae, format, path, clip, frames, z):
    with LatentWriter(vae, format).appending(path, check_output) as append:
        append(LatentHeader(clip, frames, vae.family, "", z.shape), z.reshape(-1, *z.shape[-3:]), None)


def latents(path, tensor=None, **options):
    options = {"layout": None, "normalized": None, "item": None} | options
    return ForeignLatents(Path(path), tensor).latents(random_model("wan2.1"), **options)[0]


def test_comfyui_s_files_are_raw_unless_they_are_old(tmp_path):
    save_file({"latent_tensor": first(SQUARE), "latent_format_version_0": np.zeros(0)}, tmp_path / "new.latent")
    save_file({"latent_tensor": first(SQUARE) * np.float32(0.18215)}, tmp_path / "old.latent", {"prompt": "{}"})
    for path in tmp_path.iterdir():
        assert_exact(latents(path), SQUARE)


def test_musubi_s_files_are_scaled_as_their_architecture_says(tmp_path):
    tensors = {"latents_4x2x6_float32": first(normalized(SQUARE))[0], "latents_image_4x2x6_float32": first(SQUARE)[0]}
    save_file(tensors, tmp_path / "z", {"architecture": "wan", "width": "1920", "height": "1080"})
    assert_exact(latents(tmp_path / "z"), SQUARE)
    save_file(tensors, tmp_path / "z", {"architecture": "hunyuan_video"})
    with pytest.raises(ValueError, match=r"hunyuan_video, which is not known to use wan2\.1"):
        latents(tmp_path / "z")


@pytest.mark.parametrize("layout", ["bcthw", "btchw", "bthwc", "cthw", "tchw", "thwc"])
def test_a_bare_tensor_s_shape_settles_its_layout_or_a_flag_is_asked_for(tmp_path, layout):
    def store(z):
        np.save(tmp_path / "z.npy", np.einsum(f"bthwc->{layout}", z).astype(">f8"))
        return tmp_path / "z.npy"

    assert_exact(latents(store(normalized(RAW)), normalized=True), RAW)
    with pytest.raises(ValueError, match="does not say whether they are --normalized"):
        latents(store(RAW))
    with pytest.raises(ValueError, match=f"order of its axes.*--layout {layout}"):
        latents(store(SQUARE[:, :, :, :4]), normalized=False)
    assert_exact(latents(store(SQUARE[:, :, :, :4]), normalized=False, layout=layout), SQUARE[:, :, :, :4])


def test_pytorch_s_files_with_several_tensors_or_clips(tmp_path):
    torch = pytest.importorskip("torch")
    pair = torch.from_numpy(first(np.concatenate([-RAW, RAW]))).bfloat16()
    torch.save({"latents": pair, "mask": torch.ones(3)}, tmp_path / "z.pt")
    for options, message in [
        ({}, r"\(latents, mask\).*--tensor"),
        ({"tensor": "latents"}, "--item 0 to 1"),
        ({"tensor": "mask"}, "3, 4 or 5 axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            latents(tmp_path / "z.pt", normalized=False, **options)
    assert_exact(latents(tmp_path / "z.pt", "latents", normalized=False, item=1), RAW.astype(jnp.bfloat16).astype("f4"))


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        (RAW[..., :3], ["--raw"], "have 4 channels"),
        (RAW.astype(int), ["--raw"], "latents are floats"),
        (RAW * np.nan, ["--raw"], "NaN"),
        (np.array([{}]), ["--raw"], "not a file of latents"),
        (RAW, ["--raw", "--layout", "thwc"], "a letter for each axis"),
        (RAW, [], "--normalized"),
    ],
)
def test_bad_tensors_are_named(refusal, model, values, arguments, message):
    np.save("z.npy", values)
    assert message in refusal("decode", "z.npy", "out.mp4", "--model", model, *arguments)


@pytest.mark.parametrize(("name", "options"), [("z.latent", []), ("z.safetensors", ["--format", "musubi"])])
def test_encode_writes_their_files_and_decode_restores_the_clip(facts, clip, model, name, options):
    z, frames = in_one_call("wan2.1", clip)
    facts("encode", clip, name, "--model", model, *options)
    tensors = load_file(name)
    if options:
        assert metadata(name).items() >= {"architecture": "wan", "format_version": "1.0.1", "frame_count": "11"}.items()
        assert_exact(tensors.pop("latents_4x4x6_float32"), first(normalized(z))[0])
    else:
        assert_exact(tensors.pop("latent_tensor"), first(z))
        assert tensors.pop("latent_format_version_0").shape == (0,)
    assert not tensors
    facts("decode", name, "out.mkv", "--model", model)
    assert_rounded(read("out.mkv"), frames)
    assert VideoReader("out.mkv").clip == VideoReader(clip).clip


def test_comfyui_keeps_the_latents_of_ltx_normalized(tmp_path):
    vae = random_model("ltx-video")
    shape = vae.latent_shape(vae.padded_shape((1, 7, 15, 21, 3)))
    z = np.random.default_rng(0).standard_normal(shape, np.float32)
    write(vae, "comfyui", tmp_path / "z.latent", CLIP, 7, z)
    assert_exact(load_file(tmp_path / "z.latent")["latent_tensor"], first(vae.normalize(z)))
    assert_exact(ForeignLatents(tmp_path / "z.latent").latents(vae, layout=None, normalized=None, item=None)[0], z)


def test_musubi_keeps_the_latents_of_flux_2_in_patches(tmp_path):
    vae = random_model("flux.2")
    shape = vae.latent_shape((1, 4 * vae.space_ratio, 6 * vae.space_ratio, 3))
    z, clip = np.random.default_rng(0).standard_normal(shape, np.float32), Clip(*vae.pixel_shape(shape)[1:3])
    write(vae, "musubi", tmp_path / "z", clip, 1, z)
    assert_exact(load_file(tmp_path / "z")["latents_2x3_float32"], first(vae.normalize(z))[0])
    assert_exact(ForeignLatents(tmp_path / "z").latents(vae, layout=None, normalized=None, item=None)[0], z)


MUSUBI = ["--frames", 5, "--devices", 1, "--format", "musubi"]


def test_cache_names_its_files_as_musubi_does(run, facts, model):
    for folder in ("in/sub", "stills/sub"):
        Path(folder).mkdir(parents=True)
    write_video("in/sub/a_b.mkv", moving_pattern(11, 16, 24))
    write_video("in/brief.mkv", moving_pattern(1, 16, 24))
    facts("cache", "in", "out", "--model", model, *MUSUBI, "--clips", "all")
    names = ["a_b_00000-005_0024x0016_wan", "a_b_00005-005_0024x0016_wan", "brief_00000-001_0024x0016_wan"]
    assert sorted(os.listdir("out")) == [f"{name}.safetensors" for name in names]
    facts("cache", "in", "comfy", "--model", model, *MUSUBI, "--clips", "all", "--format", "comfyui")
    assert sorted(os.listdir("comfy/sub")) == ["a_b.mkv.0001.latent", "a_b.mkv.latent"]

    write_video("stills/still.png", moving_pattern(1, 13, 22))
    arguments = ["cache", "stills", "pictures", "--model", model, *MUSUBI, "--save-dtype", "bfloat16"]
    facts(*arguments)
    with safe_open("pictures/still_0024x0016_wan.safetensors", "numpy") as file:
        assert file.get_slice("latents_1x4x6_bfloat16").get_shape() == [4, 1, 4, 6]
    shutil.copy("stills/still.png", "stills/sub/still.png")
    outcome = run(*arguments)
    assert outcome.status == 1 and "same name as stills/still.png" in outcome.err and "1 up to date" in outcome.out


def test_a_cache_for_musubi_holds_videos_or_pictures_and_never_both(run, model):
    for folder in ("mixed", "stills"):
        Path(folder).mkdir()
        write_video(f"{folder}/cat.png", moving_pattern(1, 16, 24))
    write_video("mixed/cat.mkv", moving_pattern(5, 16, 24))
    for folder in ("mixed", "stills"):
        outcome = run("cache", folder, "out", "--model", model, *MUSUBI)
        assert outcome.status == 1 and "cat.png is a picture, but out is a cache of videos" in outcome.err
        assert os.listdir("out") == ["cat_00000-005_0024x0016_wan.safetensors"]


def test_an_unreadable_kind_of_picture_does_not_make_a_musubi_cache_one_of_videos(run, model):
    Path("in").mkdir()
    write_video("in/cat.png", moving_pattern(1, 16, 24))
    Path("in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    outcome = run("cache", "in", "out", "--model", model, *MUSUBI, "--json")
    assert list(json.loads(outcome.out)["failed"]) == ["phone.HEIC"]
    assert os.listdir("out") == ["cat_0024x0016_wan.safetensors"]


def test_what_musubi_cannot_train_on_is_refused(refusal, clip, saved):
    write_video("odd.png", moving_pattern(1, 20, 24))
    for source, name, message in [
        ("odd.png", "wan2.1", "multiples of 8; pass a size like --size 16x24"),
        (clip, "qwen-image", "qwen_image takes pictures"),
        ("odd.png", "sdxl", "not known to hold the latents of this autoencoder-kl"),
    ]:
        assert message in refusal("encode", source, "z", "--model", saved(name), "--format", "musubi")


def test_qwen_image_s_file_gives_musubi_s_files_for_qwen_image(facts):
    Path("in").mkdir()
    write_video("in/a.png", moving_pattern(1, 16, 24))
    save_file(dict(jaxvae.checkpoints.state_dict(random_model("qwen-image"))), "qwen_image_vae.safetensors")
    Path("scaling.json").write_text(json.dumps({"latents_mean": [0] * 4, "latents_std": [2] * 4}))
    model = ["--model", "qwen_image_vae.safetensors", "--config", "scaling.json"]
    facts("cache", "in", "out", *model, "--devices", 1, "--format", "musubi")
    assert os.listdir("out") == ["a_0024x0016_qi.safetensors"]


@pytest.fixture
def tiny(tmp_path):
    """A TAEHV that takes the latents of the tests' Wan."""
    widths = {"encoder_width": 4, "decoder_widths": [4] * 3, "blocks_per_stage": 1, "latent_channels": 4}
    factors = {"encoder_time_factors": [2, 2], "decoder_time_factors": [2, 2]}
    jaxvae.save(jaxvae.models.build({"_class_name": "TAEHV", **widths, **factors}, rngs=nnx.Rngs(0)), tmp_path / "tiny")
    return tmp_path / "tiny"


def test_a_tiny_decoder_previews_normalised_latents_and_refuses_raw_ones(facts, refusal, clip, model, tiny):
    for name, format in [("z.latent", "comfyui"), ("z", "jaxvae"), ("normalised", "musubi")]:
        facts("encode", clip, name, "--model", model, "--format", format)
    np.save("z.npy", RAW)
    for arguments in (["z.latent"], ["z"], ["z.npy", "--raw"]):
        assert "takes only normalised" in refusal("decode", *arguments, "out.mkv", "--model", tiny)
    assert "are raw; drop --normalized" in refusal("decode", "z.latent", "out.mkv", "--model", tiny, "--normalized")
    facts("decode", "normalised", "out.mkv", "--model", tiny)
    expected = np.asarray(jaxvae.load(tiny).decode(normalized(in_one_call("wan2.1", clip)[0])))[0, :11, :13, :22]
    assert_rounded(read("out.mkv"), (expected + 1) * 127.5)


@pytest.mark.slow
@pytest.mark.skipif("JAXVAE_REAL" not in os.environ, reason="needs the real latents")
def test_real_latents_of_wan(facts, refusal):
    command = ["decode", Path(os.environ["JAXVAE_REAL"], "wan-latents/test_latents_wan.pth"), "out.mp4", "-m", "demo"]
    assert "--layout bcthw or --layout btchw; nor whether they are --normalized" in refusal(*command)
    facts(*command, "--layout", "bcthw", "--normalized")
    reader = VideoReader("out.mp4")
    assert (reader.expected_frames, reader.clip.height, reader.clip.width) == (61, 320, 512)


COMFYUI_TABLES = [table for table in layouts.TABLES if table not in ("hunyuan-video", "cogvideox")]


@pytest.mark.parametrize("table", COMFYUI_TABLES)
def test_a_single_file_has_the_published_names(table):
    vae = abstract_model(layouts.model_of(table), published=True)
    layout = family_of(vae).interop.single_file(vae.config)
    assert [layout.names(row.name) for row in layouts.rows(table)] == [row.original_name for row in layouts.rows(table)]


@pytest.mark.slow
@pytest.mark.parametrize("table", ["wan2.2", "sdxl", "variants/hunyuan-video.comfy", "ltx-2", "ltx-video"])
def test_convert_writes_a_single_file_that_loads(facts, refusal, table):
    pytest.importorskip("diffusers")
    name = layouts.model_of(table)
    layouts.write_folder(Path("m"), name)
    facts("convert", "m", "vae.safetensors")
    expected = layouts.in_original_layout(table, layouts.narrow_weights(name))
    layouts.assert_same_tensors(load_file("vae.safetensors"), expected)
    again, before = jaxvae.load("vae.safetensors"), jaxvae.load("m")
    assert again.family == before.family
    assert all(map(np.array_equal, jax.tree.leaves(again), jax.tree.leaves(before)))
    assert "--overwrite" in refusal("convert", "m", "vae.safetensors")
    assert "would overwrite the input" in refusal("convert", "vae.safetensors", "vae.safetensors", "--overwrite")


def test_ltx_s_single_file_describes_its_network():
    vae = abstract_model("ltx-video", published=True)
    config = json.loads(family_of(vae).interop.single_file(vae.config).metadata["config"])["vae"]
    encoder = [(kind, *options.values()) for kind, options in config["encoder_blocks"]]
    assert encoder[0::2] == [("res_x", depth) for depth in (4, 6, 6, 2, 2)]
    assert encoder[1::2] == [(f"compress_{axes}_res", 2) for axes in ("space", "time", "all", "all")]
    assert config["decoder_blocks"][1::2] == [["compress_all", {"residual": True, "multiplier": 2}]] * 3
    assert (config["spatial_padding_mode"], config["timestep_conditioning"]) == ("zeros", True)
