"""Files and folders in every arrangement lead to the same tensors, and mishaps to a clear error."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from jaxvae.checkpoints._errors import MAX_HEADER_BYTES
from jaxvae.checkpoints._read import read_checkpoint
from tests.checkpoints.layouts import (
    assert_same_tensors,
    in_original_layout,
    narrow_config,
    narrow_weights,
    write_folder,
    write_shards,
)

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def weights():
    return narrow_weights("wan2.1")


def as_torch(weights):
    return {name: torch.tensor(weight) for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("", {}),
        ("vae", {}),
        ("", {"subfolder": "vae/"}),
        ("vae", {"subfolder": "."}),
        ("", {"subfolder": "vae", "filename": WEIGHTS_FILE}),
        (f"vae/{WEIGHTS_FILE}", {}),
    ],
)
def test_ways_to_a_pipelines_vae(tmp_path, weights, source, options):
    root = tmp_path / "modèle: 100% [x]"
    write_folder(root / "vae")
    (root / "config.json").write_text('{"_class_name": "WanTransformer3DModel"}')
    checkpoint = read_checkpoint(str(root / source), **options)
    assert checkpoint.config == narrow_config("wan2.1")
    assert_same_tensors(checkpoint.tensors, weights)


def test_a_bin_file_is_used_only_without_safetensors(tmp_path, weights):
    torch.save(as_torch({name: -weight for name, weight in weights.items()}), tmp_path / "diffusion_pytorch_model.bin")
    write_folder(tmp_path)
    assert_same_tensors(read_checkpoint(tmp_path).tensors, weights)
    (tmp_path / WEIGHTS_FILE).unlink()
    assert_same_tensors(read_checkpoint(tmp_path).tensors, {name: -weight for name, weight in weights.items()})


def test_variants(tmp_path, weights):
    half = {name: weight.astype(np.float16) for name, weight in weights.items()}
    write_folder(tmp_path)
    save_file(half, tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    assert_same_tensors(read_checkpoint(tmp_path).tensors, weights)
    assert_same_tensors(read_checkpoint(tmp_path, variant="fp16").tensors, half)
    with pytest.raises(FileNotFoundError, match=r"no diffusion_pytorch_model\.bf16\.safetensors.*fp16.*variant="):
        read_checkpoint(tmp_path, variant="bf16")
    (tmp_path / WEIGHTS_FILE).unlink()
    with pytest.raises(FileNotFoundError, match=r"fp16.*variant="):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("index", "variant"), [("index.json", None), ("index.fp16.json", "fp16"), ("fp16.index.json", "fp16")]
)
def test_shards(tmp_path, weights, index, variant):
    write_shards(write_folder(tmp_path, name=None), weights, f"{WEIGHTS_FILE}.{index}", ".fp16" if variant else "")
    assert_same_tensors(read_checkpoint(tmp_path, variant=variant).tensors, weights)
    assert_same_tensors(read_checkpoint(tmp_path / f"{WEIGHTS_FILE}.{index}").tensors, weights)


@pytest.mark.parametrize("leftover", [WEIGHTS_FILE, "diffusion_pytorch_model.bin"])
def test_of_shards_and_a_whole_file_the_one_that_diffusers_takes_is_taken(tmp_path, weights, leftover):
    import diffusers

    stale = {name: -weight for name, weight in weights.items()}
    write_shards(write_folder(tmp_path, name=None), weights)
    index = tmp_path / f"{WEIGHTS_FILE}.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {}}))
    save_file(stale, tmp_path / leftover)
    expected = diffusers.AutoencoderKLWan.from_pretrained(tmp_path).state_dict()
    assert_same_tensors(read_checkpoint(tmp_path).tensors, expected)


def test_a_vae_at_the_top_and_another_in_vae_need_a_choice(tmp_path):
    write_folder(write_folder(tmp_path) / "vae", "qwen-image")
    with pytest.raises(ValueError, match=r"two VAEs.*subfolder='\.'"):
        read_checkpoint(tmp_path)
    assert read_checkpoint(tmp_path, subfolder=".").config == narrow_config("wan2.1")
    (tmp_path / "model_index.json").write_text("{}")
    assert read_checkpoint(tmp_path).config == narrow_config("qwen-image")


def test_broken_sets_of_shards(tmp_path, weights):
    first, second = write_shards(write_folder(tmp_path, name=None), weights)
    with pytest.raises(ValueError, match="one shard of several"):
        read_checkpoint(tmp_path / first)
    (tmp_path / second).write_bytes((tmp_path / first).read_bytes())
    with pytest.raises(ValueError, match=f"its shard {second} disagree"):
        read_checkpoint(tmp_path)
    (tmp_path / second).unlink()
    with pytest.raises(FileNotFoundError, match=second):
        read_checkpoint(tmp_path)
    (tmp_path / f"{WEIGHTS_FILE}.index.json").write_text(json.dumps({"weight_map": {"a": f"../{first}"}}))
    with pytest.raises(ValueError, match="the index's own folder"):
        read_checkpoint(tmp_path)


def test_the_authors_folder_with_a_denoiser_beside_the_vae(tmp_path, weights):
    (tmp_path / "config.json").write_text('{"_class_name": "WanModel"}')
    save_file({"patch_embedding.weight": np.ones(1)}, tmp_path / WEIGHTS_FILE)
    with pytest.raises(ValueError, match="describes a WanModel, which is not a supported VAE"):
        read_checkpoint(tmp_path)
    torch.save(as_torch(in_original_layout("wan2.1", weights)), tmp_path / "Wan2.1_VAE.pth")
    assert_same_tensors(read_checkpoint(tmp_path).tensors, weights)
    (tmp_path / "ae.safetensors").touch()
    with pytest.raises(ValueError, match=r"several weights files: Wan2.1_VAE.pth, ae.safetensors.*filename="):
        read_checkpoint(tmp_path)


def test_a_config_beside_a_file_of_another_name_is_used_only_on_request(tmp_path, weights):
    save_file(weights, tmp_path / "mine.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(narrow_config("qwen-image")))
    assert read_checkpoint(tmp_path / "mine.safetensors").config["_class_name"] == "AutoencoderKLWan"
    assert read_checkpoint(tmp_path / "mine.safetensors", config=tmp_path / "config.json").config == narrow_config(
        "qwen-image"
    )


def test_the_format_is_told_by_content(tmp_path, weights):
    save_file(weights, tmp_path / "model.ckpt")
    assert_same_tensors(read_checkpoint(tmp_path / "model.ckpt").tensors, weights)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\x10\x00\x00", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 507591892\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"GGUF\x03\x00\x00\x00\x00\x00", "a GGUF file"),
        (b"\x00\x00\x00\x20ftypisom", "neither a safetensors file nor a PyTorch checkpoint"),
        ((2**40).to_bytes(8, "little") + b"{}", "over the limit of 16 MiB"),
        ((2).to_bytes(8, "little") + b"{}", "no named tensors"),
        ((2).to_bytes(8, "little") + b"{{", "truncated or damaged"),
    ],
    ids=range(9),
)
def test_files_that_are_not_weights(tmp_path, data, cause):
    (write_folder(tmp_path, name=None) / WEIGHTS_FILE).write_bytes(data)
    with pytest.raises(ValueError, match=f"{WEIGHTS_FILE}.* {cause}"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("keep", [0.01, 0.5, 0.9999])
def test_a_truncated_safetensors_file(tmp_path, keep):
    path = write_folder(tmp_path) / WEIGHTS_FILE
    os.truncate(path, int(keep * path.stat().st_size))
    with pytest.raises(ValueError, match="truncated"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"_class_name": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must hold a JSON object"),
        (" " * (MAX_HEADER_BYTES + 1), "over the limit"),
        ('{"_class_name": "AutoencoderKLMochi"}', "AutoencoderKLMochi, which is not a supported VAE"),
        ('{"_class_name": ["a"]}', "not a supported VAE"),
    ],
    ids=range(6),
)
def test_bad_configs(tmp_path, text, cause):
    (write_folder(tmp_path / "vae") / "config.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_checkpoint(tmp_path)


def test_a_file_that_changes_during_the_load(tmp_path, weights):
    checkpoint = read_checkpoint(write_folder(tmp_path))
    save_file(weights, tmp_path / WEIGHTS_FILE, metadata={"step": "2"})
    with pytest.raises(ValueError, match="changed while it was being loaded"):
        np.asarray(checkpoint.tensors["quant_conv.bias"])


@pytest.mark.parametrize("source", ["nothing", "models/Wan2.1_VAE.pth", "./owner/name", "a/b/c", "."])
def test_missing_paths(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"does not exist|has no VAE in vae/ or its top folder"):
        read_checkpoint(source)


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "vae.pth")
    with pytest.raises(FileNotFoundError, match=r"vae\.pth"):
        read_checkpoint(tmp_path / "vae.pth")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", {"revision": "main"}, "revision='main' does not apply to the local folder"),
        (WEIGHTS_FILE, {"variant": "fp16"}, "variant='fp16' does not apply to the file"),
        ("", {"variant": "fp16", "filename": "a.pth"}, "already picks a file"),
        ("", {"family": "wan"}, "family='wan' is not known. Choose from wan2.1"),
        ("", {"config": 3}, "config must be a mapping"),
        ("config.json", {}, "Load its folder"),
    ],
)
def test_options_that_do_not_apply_are_refused(tmp_path, source, options, message):
    with pytest.raises(ValueError, match=message):
        read_checkpoint(write_folder(tmp_path) / source, **options)


def test_a_module_is_pointed_to_from_torch():
    with pytest.raises(ValueError, match="from_torch"):
        read_checkpoint(torch.nn.Identity())
