"""Blended tiles against diffusers' tiled results."""

import copy
import dataclasses
import itertools

import diffusers
import jax
import numpy as np
import pytest
import torch

import jaxvae
from jaxvae.models import Tiles
from jaxvae.models._tiles import Grid
from tests import reference
from tests.models import checks
from tests.reference import assert_exact, mesh, random, relative_error, tiny

slow = pytest.mark.slow


def tiled(name, size, stride, frames=None, frame_stride=None):
    """diffusers' model, set to tiles of so many latents; ours; and the same tiles in our terms."""
    model, vae = tiny(name)
    model, ratio = copy.deepcopy(model), vae.space_ratio
    model.use_tiling = size is not None
    if size is not None:
        for side in ("size", "height", "width"):
            setattr(model, f"tile_sample_min_{side}", size * ratio)
            setattr(model, f"tile_latent_min_{side}", size)
            setattr(model, f"tile_sample_stride_{side}", stride * ratio)
        for suffix in ("", "_height", "_width"):
            setattr(model, f"tile_overlap_factor{suffix}", 1 - stride / size)
    if frames is not None:
        model.use_framewise_encoding = model.use_framewise_decoding = True
        model.tile_sample_min_num_frames, model.tile_sample_stride_num_frames = frames, frame_stride
    return model, vae, Tiles(size and size * ratio, stride and stride * ratio, frames, frame_stride)


@pytest.mark.parametrize(
    ("name", "latents", "tiles"),
    [
        ("flux.1", (2, 8, 5), (4, 3)),
        pytest.param("hunyuan-video", (1, 6, 5, 4), (4, 2, 16, 12), marks=slow),
        pytest.param("hunyuan-video", (1, 7, 2, 3), (None, None, 16, 12), marks=slow),
        pytest.param("hunyuan-video-1.5", (1, 3, 5, 3), (4, 3), marks=slow),
        pytest.param("qwen-image", (1, 1, 5, 3), (4, 3), marks=slow),
        pytest.param("wan2.2", (1, 2, 6, 2), (2, 1), marks=slow),
        pytest.param("cogvideox", (1, 3, 3, 5), (4, 3), marks=slow),
    ],
    ids=str,
)
def test_one_device(name, latents, tiles):
    model, vae, tiles = tiled(name, *tiles)
    checks.check_both_ways(model, vae, latents, tiles=tiles)
    z, _ = checks.inputs(vae, latents)
    assert relative_error(checks.decoded(model, z), checks.decoded(tiny(name)[0], z)) > 1e-2, "tiles must matter"


@pytest.mark.parametrize(
    ("name", "latents", "tiles", "axes"),
    [
        ("flux.1", (2, 8, 5), (4, 3), {"height": 2, "width": 3}),
        pytest.param("hunyuan-video", (1, 8, 6, 2), (4, 2, 16, 12), {"time": 3}, marks=slow),
        pytest.param("ltx-video", (2, 2, 5, 2), (4, 3), {"height": 4}, marks=slow),
    ],
    ids=str,
)
def test_tiles_are_dealt_over_a_mesh(name, latents, tiles, axes):
    model, vae, tiles = tiled(name, *tiles)
    checks.check_decode(model, vae, latents, tiles=tiles, mesh=mesh(**axes))


@slow
def test_clamping_comes_after_blending_and_not_at_all_for_qwen_image():
    for name in ("wan2.1", "qwen-image"):
        model, _, tiles = tiled(name, 4, 3)
        model.decoder.conv_out.weight *= 8
        z = random(1, 1, 5, 3, 4)
        expected = reference.from_torch(checks.torch_decode(model, reference.to_torch(z)))
        assert (np.abs(expected) >= 1).mean() > 0.2
        assert_exact(jaxvae.from_torch(model).decode(z, tiles=tiles), expected)


@slow
def test_under_jit_and_grad_on_a_mesh():
    model, vae, tiles = tiled("flux.1", 4, 3)
    z, cotangent = random(1, 8, 3, 4), random(1, 16, 6, 3, seed=1)
    leaf = reference.to_torch(z).requires_grad_()
    expected = model.decode(leaf).sample
    expected.backward(reference.to_torch(cotangent))

    @jax.jit
    def both(vae, z):
        y, backward = jax.vjp(lambda z: vae.decode(z, tiles=tiles, mesh=mesh(height=2), remat=True), z)
        return y, backward(jax.device_put(cotangent, jax.typeof(y).sharding.update(mesh=mesh(height=2))))[0]

    y, gradient = both(vae, z)
    assert_exact(y, reference.from_torch(expected))
    assert_exact(gradient, reference.from_torch(leaf.grad))


@pytest.mark.parametrize("name", list(reference.TINY))
def test_true_means_the_sizes_that_diffusers_starts_with(name):
    config = reference.config(name, published=True)
    with torch.device("meta"):
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    tiles, theirs = checks.abstract(name, published=True).tiles, vars(model)
    for axis, side in enumerate(("height", "width")):
        size = theirs.get(f"tile_sample_min_{side}") or model.tile_sample_min_size
        overlap = theirs.get(f"tile_overlap_factor_{side}") or theirs.get("tile_overlap_factor")
        assert tiles.size[axis] == size
        stride = tiles.stride[axis] if tiles.stride else 3 * size // 4
        assert stride == (theirs.get(f"tile_sample_stride_{side}") or int(size * (1 - overlap)))
    in_time = theirs.get("use_framewise_decoding")
    expected = (model.tile_sample_min_num_frames, model.tile_sample_stride_num_frames) if in_time else (None, None)
    assert (tiles.frames, tiles.frame_stride) == expected


def stitched(grid, results):
    """What the weights make of each tile's result, which `results` holds by where the tile starts."""
    total = np.zeros(grid.out_size[1:], np.float32)
    for group in grid.groups():
        for *_, row, column, _, weights in group.tiles:
            y = results[row, column]
            total[row : row + y.shape[0], column : column + y.shape[1]] += group.maps[weights] * y
    return total


@dataclasses.dataclass(frozen=True)
class SpreadTiles(Tiles):
    """As a family would define tiles that are all of one size, and blended with their neighbours' own values."""

    _blends_blended = False

    def _spans(self, length, size, stride):
        starts = np.linspace(0, length - size, -(-(length - size) // stride) + 1).astype(int).tolist()
        return [(start, start + size) for start in starts]


def test_a_family_can_lay_and_blend_its_tiles_otherwise():
    grid = Grid.of(SpreadTiles(8, 6), checks.abstract("flux.1"), "decode", (1, 9, 12, 4))
    _, rows, columns = grid.outputs
    results = {(top, left): random(8, 8, seed=100 * top + left) for top, _ in rows for left, _ in columns}
    tiles = [[torch.tensor(results[top, left]) for left, _ in columns] for top, _ in rows]
    overlaps = ([a[1] - b[0] for a, b in itertools.pairwise(spans)] for spans in (rows, columns))
    h3 = object.__new__(diffusers.AutoencoderKLMiniMaxH3)
    assert_exact(stitched(grid, results), h3._stitch_tiles(tiles, *overlaps))


def test_tiles_apply_only_when_asked_for_unless_they_are_part_of_the_model():
    vae, tiles = checks.abstract("flux.1"), Tiles(8)
    vae.tiles = tiles
    assert [vae._chosen_tiles(given) for given in (None, False, True)] == [None, None, tiles]
    vae._always_tiled = True
    assert [vae._chosen_tiles(given) for given in (None, False, True)] == [tiles, None, tiles]
    assert Grid.of(tiles, vae, "decode", (1, 4, 4, 4)) is None


@slow
def test_a_plan_with_tiles_does_not_grow_with_the_picture_but_for_the_result():
    vae = checks.abstract("flux.1")
    small, large = (jaxvae.plan(vae, (1, side, side, 3), tiles=Tiles(32, 32)) for side in (64, 256))
    assert large.working_bytes - large.output_bytes < 1.1 * small.working_bytes
    assert large.memory_bytes < jaxvae.plan(vae, (1, 256, 256, 3)).memory_bytes / 2
    assert "Tiles(size=(32, 32)" in str(large)


@pytest.mark.parametrize(
    ("name", "tiles", "message"),
    [
        ("flux.1", lambda: Tiles(), "needs a size"),
        ("flux.1", lambda: Tiles(0), "size=0"),
        ("flux.1", lambda: Tiles((8, 8, 8)), "a pair"),
        ("flux.1", lambda: Tiles(8, 10), "stride of 10 for tiles of 8"),
        ("flux.1", lambda: Tiles(8, 5), "5 is not a multiple of 2"),
        ("flux.1", lambda: 256, "tiles=256 is not valid"),
        ("flux.1", lambda: Tiles(frames=8), "cannot be cut into tiles along time"),
        ("cogvideox", lambda: Tiles(frames=8), "cannot be cut into tiles along time"),
    ],
)
def test_mistakes_are_named(name, tiles, message):
    vae = checks.abstract(name)
    with pytest.raises(ValueError, match=message):
        vae.decode(np.zeros((1,) * (3 + vae.is_video) + (4,), np.float32), tiles=tiles())
