"""`save` writes what diffusers reads, and never spoils what exists."""

import copy
import json
import os
import resource
import signal

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxvae
from jaxvae.checkpoints import export_tensors
from tests import reference
from tests.checkpoints.layouts import assert_same_tensors, write_shards

FILES = {"config.json", "diffusion_pytorch_model.safetensors"}


@pytest.fixture
def vae():
    return reference.tiny("wan2.1")[1]


@pytest.fixture
def other():
    return reference.tiny("qwen-image")[1]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def public(config):
    return json.loads(json.dumps({name: value for name, value in config.items() if not name.startswith("_")}))


@pytest.mark.parametrize("name", reference.TINY)
def test_diffusers_loads_what_was_saved(tmp_path, name):
    model, vae = reference.tiny(name)
    jaxvae.save(vae, tmp_path / "new" / "vae")
    loaded, report = type(model).from_pretrained(tmp_path / "new" / "vae", output_loading_info=True)
    assert not any(report.values())
    assert_same_tensors(loaded.state_dict(), {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    assert public(loaded.config).items() <= public(model.config).items()


def test_half_precision_on_a_mesh_comes_back_bit_for_bit(tmp_path):
    model = reference.tiny("wan2.1")[0]
    vae = jaxvae.from_torch(model, dtype="bfloat16", mesh=reference.mesh(height=2))
    jaxvae.save(vae, tmp_path)
    again = jaxvae.load(tmp_path, dtype="bfloat16")
    assert again.config == vae.config
    assert_same_tensors(dict(export_tensors(again)), dict(export_tensors(vae)))
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).state_dict()
    assert all(torch.equal(loaded[name], tensor.bfloat16()) for name, tensor in model.state_dict().items())


def test_changed_weights_are_what_is_saved(tmp_path, vae):
    jaxvae.save(jax.tree.map(np.negative, vae), tmp_path)
    expected = {name: -weight for name, weight in export_tensors(vae)}
    assert_same_tensors(dict(export_tensors(jaxvae.load(tmp_path))), expected)


def test_other_files_stay_and_new_ones_have_the_usual_permissions(tmp_path, vae):
    (tmp_path / "notes.txt").write_text("mine")
    jaxvae.save(vae, tmp_path)
    assert set(os.listdir(tmp_path)) == FILES | {"notes.txt"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_model_is_replaced_only_on_request_and_then_wholly(tmp_path, vae, other):
    jaxvae.save(vae, tmp_path)
    write_shards(tmp_path, dict(export_tensors(vae)))
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jaxvae.save(other, tmp_path)
    assert snapshot(tmp_path) == before
    jaxvae.save(other, tmp_path, overwrite=True)
    assert set(os.listdir(tmp_path)) == FILES
    assert jaxvae.load(tmp_path).family == "qwen-image"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("out", "is a file"),
        ("out/config.json", "not known to be a VAE's"),
        ("out/diffusion_pytorch_model.safetensors", "not known to be a VAE's"),
        ("out/vae/config.json", "is a pipeline"),
    ],
)
def test_anything_else_is_never_replaced(tmp_path, vae, file, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text('{"_class_name": "UNet2DModel"}')
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        jaxvae.save(vae, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("target", ["old", "new"])
def test_running_out_of_room_changes_nothing(tmp_path, vae, other, target):
    jaxvae.save(vae, tmp_path / "old")
    before = snapshot(tmp_path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            jaxvae.save(other, tmp_path / target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("interrupted", "family"), [("fsync", "wan2.1"), ("replace", "qwen-image")])
def test_ctrl_c_leaves_one_whole_model(tmp_path, monkeypatch, vae, other, interrupted, family):
    jaxvae.save(vae, tmp_path)
    real = getattr(os, interrupted)

    def once_then_interrupt(*args):
        monkeypatch.undo()
        real(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, interrupted, once_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxvae.save(other, tmp_path, overwrite=True)
    assert set(os.listdir(tmp_path)) == FILES
    assert jaxvae.load(tmp_path).family == family


@pytest.mark.parametrize("name", ["diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.bin"])
def test_another_copy_of_the_old_weights_is_neither_deleted_nor_left_to_go_stale(tmp_path, vae, other, name):
    jaxvae.save(vae, tmp_path)
    (tmp_path / name).write_text("weights")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=f"also holds {name}"):
        jaxvae.save(other, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_shards_without_their_index_are_not_deleted(tmp_path, vae):
    (tmp_path / "diffusion_pytorch_model-00001-of-00002.safetensors").write_text("a denoiser, half downloaded")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not known to be a VAE's"):
        jaxvae.save(vae, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda vae: setattr(vae, "encoder", None), "encoder"),
        (lambda vae: setattr(vae, "normalize", abs), "normalize"),
        (lambda vae: setattr(vae.decoder, "norm_out", jaxvae.nn.RMSNorm(4)), r"decoder\.norm_out"),
        (lambda vae: setattr(vae.decoder, "extra", nnx.Linear(1, 1, rngs=nnx.Rngs(0))), r"decoder\.extra"),
        (lambda vae: vae.decoder.up_blocks.append(jaxvae.nn.Upsample()), r"decoder\.up_blocks\.3"),
        (lambda vae: setattr(vae.decoder.conv_out, "bias", nnx.Param(np.ones(1))), r"shape of decoder\.conv_out\.bias"),
    ],
)
def test_a_change_that_the_config_does_not_hold_is_refused(tmp_path, vae, change, message):
    change(vae := nnx.clone(vae))
    with pytest.raises(ValueError, match=f"no place for that: .*{message}"):
        jaxvae.save(vae, tmp_path)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("name", ["taesd", "flux.2", "dc-ae"])
def test_copies_notes_and_training_mode_are_no_changes(tmp_path, name):
    vae = copy.deepcopy(reference.tiny(name)[1])
    vae.note = "after 100 steps"
    vae.eval()
    jaxvae.save(vae, tmp_path)
    assert jaxvae.load(tmp_path).config == vae.config


def test_another_activation_is_a_change(tmp_path):
    vae = nnx.clone(reference.tiny("taesd")[1])
    vae.decoder.layers_1.fn = jax.nn.relu6
    with pytest.raises(ValueError, match=r"no place for that: decoder\.layers_1\.fn\."):
        jaxvae.save(vae, tmp_path)


def test_swapped_arguments(tmp_path, vae):
    with pytest.raises(ValueError, match="a jaxvae model and then a folder"):
        jaxvae.save(tmp_path, vae)
