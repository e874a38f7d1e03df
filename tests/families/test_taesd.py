"""TAESD against diffusers, and its author's files."""

import copy

import jax
import numpy as np
import pytest
import torch

import jaxvae
from jaxvae.checkpoints import state_dict
from jaxvae.diffusers import PipelineVAE
from jaxvae.models import Tiles
from tests import reference
from tests.checkpoints.layouts import assert_same_tensors, diffusers_skeleton, interpret_shapes
from tests.families import checks
from tests.reference import assert_exact, mesh, tiny, to_torch

LATENTS = (2, 3, 5)


def authors_half(model, half):
    """The state of the author's `Sequential`, in whose decoder the clamp is layer 0."""
    clamp = [torch.nn.Identity()] if half == "decoder" else []
    return torch.nn.Sequential(*clamp, *getattr(model, half).layers).state_dict()


@pytest.fixture(scope="module")
def authors_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taesd")
    for half in ("encoder", "decoder"):
        torch.save(authors_half(tiny("taesd")[0], half), folder / f"taesd_{half}.pth")
    return folder


def test_one_device():
    checks.check_both_ways(*tiny("taesd"), LATENTS)


@pytest.mark.slow
def test_uneven_mesh():
    checks.check_both_ways(*tiny("taesd"), (3, 3, 5), mesh=mesh(batch=2, height=2, width=2))


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("taesd"), (2, 4, 3))


@pytest.mark.slow
def test_published_config():
    checks.check_published("taesd", (2, 5, 7))


@pytest.mark.slow
def test_bfloat16():
    checks.check_bfloat16("taesd", (1, 6, 8))


@pytest.mark.slow
@pytest.mark.parametrize("latents", [(1, 10, 6), (1, 6, 3)], ids=["many tiles", "fits one tile but is cut"])
def test_tiles_are_laid_over_each_other_as_in_diffusers(latents):
    model, vae = tiny("taesd")
    model = copy.deepcopy(model)
    model.use_tiling, model.spatial_scale_factor = True, vae.space_ratio
    model.tile_latent_min_size, model.tile_sample_min_size, model.tile_overlap_factor = 8, 32, 0.375
    checks.check_both_ways(model, vae, latents, tiles=Tiles(32, 20))
    z, _ = checks.inputs(vae, latents)
    assert reference.relative_error(checks.decoded(model, z), checks.decoded(tiny("taesd")[0], z)) > 1e-2


def test_a_sample_is_the_latent():
    vae = tiny("taesd")[1]
    posterior = vae.encode(checks.inputs(vae, LATENTS)[1])
    np.testing.assert_array_equal(posterior.sample(jax.random.key(0)), posterior.mean)
    np.testing.assert_array_equal(vae.normalize(posterior.mean), posterior.mean)


def test_a_folder_of_the_authors_two_files_is_one_model(authors_folder):
    vae, expected = jaxvae.load(authors_folder), tiny("taesd")[1]
    assert vae.config == expected.config
    assert_same_tensors(state_dict(vae), state_dict(expected))


@pytest.mark.parametrize(("half", "other"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_either_file_loads_alone_and_is_saved_so(authors_folder, tmp_path, half, other):
    model, whole = tiny("taesd")
    jaxvae.save(jaxvae.load(authors_folder / f"taesd_{half}.pth"), tmp_path)
    vae = jaxvae.load(tmp_path)
    (checks.check_encode if half == "encoder" else checks.check_decode)(model, vae, LATENTS)
    z, x = checks.inputs(whole, LATENTS)
    with pytest.raises(ValueError, match=f"has no {other}"):
        vae.decode(z) if half == "encoder" else vae.encode(x)
    if half == "decoder":
        assert_exact(PipelineVAE(vae).decode(to_torch(z), return_dict=False)[0], model.decode(to_torch(z)).sample)


@pytest.mark.parametrize("prefix", ["", "taesd_", "vae.taesd_", "diffusers"])
def test_the_published_config_follows_from_shapes(prefix):
    config = reference.config("taesd", published=True)
    model = diffusers_skeleton(config)
    halves = {half: authors_half(model, half) for half in ("encoder", "decoder")}
    named = {f"{prefix}{half}.{name}": tensor for half in halves for name, tensor in halves[half].items()}
    tensors = model.state_dict() if prefix == "diffusers" else named
    checkpoint = interpret_shapes({name: tensor.shape for name, tensor in tensors.items()})
    assert checkpoint.config.items() <= config.items() and len(checkpoint.config) == 8
    assert checkpoint.tensors.keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("field", "value"),
    [("decoder_block_out_channels", [16, 8, 8]), ("num_encoder_blocks", [1, 1]), ("upsample_fn", "bilinear")],
)
def test_unsupported_value_is_refused(field, value):
    with pytest.raises(ValueError, match="unsupported variant"):
        checks.abstract("taesd", **{field: value})


def test_a_pipeline_gets_latents_and_no_distribution():
    theirs, ours = tiny("taesd")
    adapter, x = PipelineVAE(ours), to_torch(checks.inputs(ours, LATENTS)[1])
    assert type(adapter.encode(x)) is type(theirs.encode(x))
    assert_exact(adapter.encode(x).latents, theirs.encode(x).latents)
    assert_exact(adapter.encode(x, return_dict=False)[0], theirs.encode(x).latents)


@pytest.mark.slow
def test_compare_agrees_in_every_convolution():
    theirs, ours = tiny("taesd")
    report = jaxvae.testing.compare(ours, theirs, every_block=True)
    assert report.ok and not report.hints
    assert len(report.blocks) > 20 and max(report.blocks.values()) < 1e-4
