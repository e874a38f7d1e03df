"""`load` builds the model that the checkpoint describes, with exactly its weights."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import jaxvae
from jaxvae.checkpoints import _sources, export_tensors, named_variables
from jaxvae.checkpoints._fill import _packed, check_fits
from jaxvae.families import abstract_model
from tests import reference
from tests.checkpoints.layouts import (
    TABLES,
    assert_same_tensors,
    in_original_layout,
    interpret_shapes,
    model_of,
    narrow_weights,
    published_config,
    published_shapes,
)


@functools.cache
def published_skeleton(model):
    return abstract_model(published_config(model))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Wan 2.1, saved by diffusers."""
    path = tmp_path_factory.mktemp("vae")
    reference.tiny("wan2.1")[0].save_pretrained(path)
    return path


@pytest.fixture
def weights():
    return {name: tensor.numpy() for name, tensor in reference.tiny("wan2.1")[0].state_dict().items()}


@pytest.mark.parametrize("layout", ["diffusers", "original"])
@pytest.mark.parametrize("table", TABLES)
def test_both_layouts_fill_the_published_model(table, layout):
    tensors = interpret_shapes(published_shapes(table, layout)).tensors
    vae = published_skeleton(model_of(table))
    check_fits(vae, tensors)
    shapes = {name: mapped.torch_shape for name, mapped in named_variables(vae).items()}
    assert shapes == published_shapes(table, "diffusers")


@pytest.mark.parametrize(
    "table", [table if table == "wan2.1" else pytest.param(table, marks=pytest.mark.slow) for table in TABLES]
)
def test_a_narrow_model_in_the_authors_layout_needs_no_config(tmp_path, table):
    weights = narrow_weights(model_of(table))
    named = {f"vae.{name}": torch.tensor(weight) for name, weight in in_original_layout(table, weights).items()}
    torch.save({"state_dict": named | {"model.diffusion_model.weight": torch.ones(2)}}, tmp_path / "model.ckpt")
    vae = jaxvae.load(tmp_path / "model.ckpt")
    assert_same_tensors(dict(export_tensors(vae)), weights)
    if table in ("sdxl", "flux.1", "cogvideox", "hunyuan-video-1.5"):
        with pytest.raises(ValueError, match="does not say how its latents are scaled"):
            vae.denormalize(np.ones((1,) * (3 + vae.is_video) + (vae.latent_channels,), np.float32))


@pytest.mark.parametrize("inputs", [11, 411], ids=["one thread", "several"])
def test_kernels_wider_than_a_tile_are_copied_whole(inputs):
    kernel = reference.random(131, inputs, 2, 3).transpose(2, 3, 1, 0)
    with ThreadPoolExecutor(2) as pool:
        packed = _packed(kernel, np.dtype("float16"), pool)
    np.testing.assert_array_equal(packed, kernel.astype(np.float16), strict=True)


def test_a_folder_from_diffusers_gives_the_same_model_as_the_module(folder):
    vae, expected = jaxvae.load(folder), reference.tiny("wan2.1")[1]
    assert jax.tree.structure(vae) == jax.tree.structure(expected)
    assert_same_tensors(dict(export_tensors(vae)), dict(export_tensors(expected)))
    assert not any(leaf.committed for leaf in jax.tree.leaves(vae))


@pytest.mark.parametrize(
    ("stored", "options", "kept"),
    [
        ("bfloat16", {}, "float32"),
        ("float16", {"dtype": "bfloat16"}, "bfloat16"),
        ("float32", {"dtype": jnp.float16, "param_dtype": "float32", "precision": "highest"}, "float32"),
    ],
)
def test_dtypes(tmp_path, weights, stored, options, kept):
    weights = {name: weight.astype(jnp.dtype(stored)) for name, weight in weights.items()}
    save_file(weights, tmp_path / "vae.safetensors")
    vae = jaxvae.load(tmp_path / "vae.safetensors", **options)
    assert (vae.dtype, vae.precision) == (jnp.dtype(options.get("dtype", "float32")), options.get("precision"))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(vae)} == {kept}
    expected = {name: weight.astype(jnp.dtype(kept)) for name, weight in weights.items()}
    assert_same_tensors(dict(export_tensors(vae)), expected)


def test_a_mesh_gets_a_copy_on_each_device(folder, weights):
    mesh = reference.mesh(height=2, width=2)
    with jax.set_mesh(mesh):
        vae = jaxvae.load(folder, mesh=mesh)
    assert all(leaf.sharding.mesh == mesh and leaf.is_fully_replicated for leaf in jax.tree.leaves(vae))
    assert_same_tensors(dict(export_tensors(vae)), weights)


def test_unknown_scaling_stops_only_normalize(tmp_path, weights):
    save_file(weights, tmp_path / "vae.safetensors")
    z = np.ones((1, 1, 1, 1, 4), np.float32)
    with pytest.raises(ValueError, match="does not say how its latents are scaled"):
        jaxvae.load(tmp_path / "vae.safetensors").normalize(z)
    vae = jaxvae.load(tmp_path / "vae.safetensors", config={"latents_mean": [3] * 4, "latents_std": [4] * 4})
    np.testing.assert_array_equal(vae.normalize(z), -0.5 * z)


def test_missing_extra_and_misshapen_tensors_are_listed_together():
    shapes = published_shapes("wan2.1", "original") | {"conv2.bias": (17,), "decoder.surprise.weight": (1,)}
    del shapes["decoder.head.0.gamma"]
    with pytest.raises(ValueError) as error:
        check_fits(published_skeleton("wan2.1"), interpret_shapes(shapes).tensors)
    assert str(error.value).splitlines()[1:4] == [
        "  1 missing: decoder.norm_out.gamma.",
        "  1 unused: decoder.surprise.weight.",
        "  1 misshapen: post_quant_conv.bias (stored as conv2.bias) is (17,), not (16,).",
    ]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"new_trick": True}, "new_trick"),
        ({"base_dim": 6}, r"(?s)diffusion_pytorch_model.safetensors do not fit.*misshapen"),
        ({"num_res_blocks": 10**9}, "far more than the weights hold"),
        ({"dim_mult": 4}, "dim_mult is 4, but must be a list"),
    ],
)
def test_a_config_that_does_not_describe_the_weights(folder, tmp_path, weights, field, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | field))
    save_file(weights, tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(ValueError, match=message):
        jaxvae.load(tmp_path)


def test_an_unknown_field_is_taken_out_as_its_error_offers(folder, tmp_path, weights):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"new": 1}))
    save_file(weights, tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(ValueError, match=r"config=\{'new': None\}"):
        jaxvae.load(tmp_path)
    assert jaxvae.load(tmp_path, config={"new": None}).config == jaxvae.load(folder).config


@pytest.mark.parametrize("option", [{"dtype": "int8"}, {"param_dtype": "x"}, {"precision": "best"}, {"mesh": 4}])
def test_bad_options_are_refused_before_the_source_is_looked_at(tmp_path, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}="):
        jaxvae.load(tmp_path / "nothing", **option)


def test_demo_means_the_bundled_folder_even_beside_a_folder_of_that_name(folder, tmp_path, monkeypatch, weights):
    monkeypatch.setattr(_sources, "_DEMO", folder)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert_same_tensors(dict(export_tensors(jaxvae.load("demo"))), weights)
    with pytest.raises(FileNotFoundError, match="has no VAE"):
        jaxvae.load("./demo")


def test_loading_and_saving_need_no_torch(tmp_path):
    torch.save({k: v.bfloat16() for k, v in reference.tiny("wan2.1")[0].state_dict().items()}, tmp_path / "vae.pth")
    program = (
        "import sys; sys.modules['torch'] = None; import jaxvae, jaxvae.testing;"
        "jaxvae.save(jaxvae.load('vae.pth', dtype='bfloat16'), 'out'); print(jaxvae.load('out').family)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.stdout == "wan2.1\n", result.stderr
