"""PSNR, SSIM and LPIPS: their values, their gradients, and meshes."""

import hashlib
import importlib.metadata
import itertools

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding

from jaxvae.metrics import LPIPS, ClipScorer, psnr, ssim
from tests.metrics import references
from tests.reference import assert_exact


def pair(*shape):
    random = np.random.default_rng(0)
    a = np.float32(0.6 * np.sin(random.normal(size=shape).cumsum(-2) / 3))
    return a, np.float32(0.9 * a + 0.05 + 0.1 * random.normal(size=shape))


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    return references.save_random_vgg(tmp_path_factory.mktemp("vgg") / "vgg.safetensors")


@pytest.mark.parametrize(("ours", "theirs"), [(psnr, references.psnr), (ssim, references.ssim)])
def test_each_frame_scores_as_in_scikit_image(ours, theirs):
    a, b = pair(2, 3, 18, 21, 3)
    expected = [[theirs(*frames) for frames in zip(*clips, strict=True)] for clips in zip(a, b, strict=True)]
    np.testing.assert_allclose(ours(a, b), expected, rtol=1e-5)
    assert ours(a[0, 0], b[0, 0]).shape == ()
    half = [x.astype(jax.numpy.bfloat16) for x in (a[0, 0], b[0, 0])]
    assert ours(*half) == pytest.approx(theirs(*half), rel=1e-5)


def test_lpips_and_its_gradient_follow_the_definition(vgg):
    a, b = pair(2, 18, 21, 3)
    tensor = torch.tensor(a, requires_grad=True)
    expected = references.torch_lpips(vgg)(tensor, torch.tensor(b))
    expected.sum().backward()
    distances, pull_back = jax.vjp(lambda a: LPIPS(vgg)(a, b), a)
    assert_exact(distances, expected.detach().numpy())
    assert_exact(pull_back(np.ones(2, np.float32))[0], tensor.grad.numpy())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(["psnr", "ssim"], [AxisType.Auto, AxisType.Explicit]),
        pytest.param("lpips", AxisType.Explicit, marks=pytest.mark.slow),  # Training's tests have it on Auto axes.
    ],
)
def test_values_and_gradients_are_the_same_on_a_mesh(vgg, name, kind):
    metric = LPIPS(vgg) if name == "lpips" else jax.tree_util.Partial({"psnr": psnr, "ssim": ssim}[name])
    a, b = pair(1, 3, 16, 18, 3)
    mesh = jax.make_mesh((2, 2), ("height", "width"), (kind, kind), devices=jax.devices()[:4])
    split = jax.device_put((a, b), NamedSharding(mesh, jax.P(None, None, "height", "width")))
    assert_exact(metric(*split), metric(a, b))
    gradient = jax.jit(jax.grad(lambda a, b, metric: metric(a, b).sum()))
    expected = gradient(a, b, metric)
    with jax.set_mesh(mesh):
        actual = gradient(*split, metric)
    assert np.abs(expected).max() > 0
    assert_exact(actual, expected)


def test_ssim_has_a_finite_gradient_on_flat_pictures():
    flat = np.zeros((12, 12, 3), np.float32)
    assert np.isfinite(jax.grad(ssim)(flat, flat)).all()


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.zeros((2, 16, 16, 3)), np.zeros((16, 16, 3)), "one shape"),
        (np.zeros((16, 16, 3), np.uint8), np.zeros((16, 16, 3)), "x / 127.5 - 1"),
        (np.zeros((2, 3, 16, 16)), np.zeros((2, 3, 16, 16)), "channels-first"),
        (np.zeros((10, 16, 3)), np.zeros((10, 16, 3)), "at least 11 pixels"),
    ],
)
def test_bad_pixels_are_refused(a, b, message):
    with pytest.raises(ValueError, match=message):
        ssim(a, b)


def test_the_linear_layers_are_the_authors(vgg):
    """The digest is of the values in `lpips/weights/v0.1/vgg.pth` of their `lpips` 0.1.4."""
    digest = hashlib.sha256(np.concatenate([head.kernel[...] for head in LPIPS(vgg).heads]))
    assert digest.hexdigest() == "9153a2043dccf3b525d4f13db916e93ef040548ea923b6f2100de5ebac141a78"


def test_missing_weights_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"LPIPS needs VGG-16.*gone\.safetensors"):
        LPIPS(tmp_path / "gone.safetensors")
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(ValueError, match="finetune extra"):
        LPIPS()


def test_a_clip_is_clamped_and_a_perfect_frame_leaves_the_mean_finite():
    white, scorer = np.full((16, 16, 3), 255, np.uint8), ClipScorer(None)
    for level in (1.5, 0.8, 0.98):
        scorer.add(white, np.full(white.shape, level, np.float32))
    scores = scorer.scores()
    assert (scores["psnr"], scores["lpips"], scorer.worst_frame()) == (pytest.approx((100 + 20 + 40) / 3), None, 1)
    assert scores["flicker"] == pytest.approx(127.5 * (0.2 + 0.18) / 2, rel=1e-5)


def test_the_colours_of_transparent_pixels_do_not_count():
    scorer = ClipScorer(None)
    scorer.add(np.zeros((16, 16, 4), np.uint8), np.tile(np.float32([0.3, 1, -0.5, -1]), (16, 16, 1)))
    assert scorer.scores() == {"psnr": 100, "ssim": pytest.approx(1), "lpips": None, "flicker": None}
