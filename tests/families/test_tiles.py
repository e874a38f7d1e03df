"""Blended tiles against diffusers' tiled results."""

import copy
import dataclasses
import itertools

import diffusers
import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxvae
from jaxvae.models import Tiles
from jaxvae.runtime.tiles import Grid
from tests import reference
from tests.families import checks
from tests.reference import assert_exact, mesh, random, relative_error, tiny

slow = pytest.mark.slow


def tiled(name, size, stride, frames=None, frame_stride=None):
    """diffusers' model, set to tiles of so many latents; ours; and the same tiles in our terms."""
    model, vae = tiny(name)
    model, ratio = copy.deepcopy(model), vae.space_ratio
    model.use_tiling = size is not None
    model.spatial_compression_ratio = ratio  # Wan reads it from a field that the tiny config leaves as published.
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
        ("flux.1", (2, 5, 2), (4, 3)),
        pytest.param("hunyuan-video", (1, 5, 5, 2), (4, 3, 16, 12), marks=slow),
        pytest.param("hunyuan-video-1.5", (1, 2, 5, 2), (4, 3), marks=slow),
        pytest.param("wan2.2", (1, 1, 9, 1), (4, 3), marks=slow),
        pytest.param("cogvideox", (1, 3, 2, 5), (4, 3), marks=slow),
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
        pytest.param("flux.1", (2, 8, 5), (4, 3), {"height": 2, "width": 3}, marks=slow),
        pytest.param("hunyuan-video", (1, 8, 2, 2), (None, None, 16, 12), {"time": 3}, marks=slow),
        pytest.param("ltx-video", (2, 2, 8, 2), (4, 3), {"height": 4}, marks=slow),
    ],
    ids=str,
)
def test_tiles_are_dealt_over_a_mesh(name, latents, tiles, axes):
    model, vae, tiles = tiled(name, *tiles)
    checks.check_decode(model, vae, latents, tiles=tiles, mesh=mesh(**axes))


@slow
def test_clamping_comes_after_blending_and_not_at_all_for_qwen_image():
    for name in ("wan2.1", "qwen-image"):
        model, vae, tiles = tiled(name, 4, 2)
        vae, z = nnx.clone(vae), random(1, 1, 6, 2, 4)
        model.decoder.conv_out.weight *= 24
        vae.decoder.conv_out.kernel[...] *= 24
        expected = reference.from_torch(checks.torch_decode(model, reference.to_torch(z)))
        assert (np.abs(expected) >= 1).mean() > 0.2
        assert_exact(vae.decode(z, tiles=tiles), expected)


@slow
def test_under_jit_and_grad_on_a_mesh():
    model, vae, tiles = tiled("flux.1", 4, 3)
    z, cotangent = random(1, 10, 2, 4), random(1, 20, 4, 3, seed=1)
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


@slow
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
        if shared := theirs.get(f"tile_sample_min_overlap_{side}"):
            overlap = shared / size
        assert stride == (theirs.get(f"tile_sample_stride_{side}") or int(size * (1 - overlap)))
    in_time = theirs.get("use_framewise_decoding")
    expected = (model.tile_sample_min_num_frames, model.tile_sample_stride_num_frames) if in_time else (None, None)
    assert (tiles.frames, tiles.frame_stride) == expected


def grid_of(tiles, vae, direction, shape):
    sizes = ((1, *each[1:-1])[-3:] for each in (shape, vae.spec.result_shape(direction, shape)))
    return Grid.of(tiles, direction, (vae.time_ratio, vae.space_ratio, vae.space_ratio), *sizes)


def stitched(grid, network, x):
    """What the grid's weights make of `network`'s result for each tile of `x`, which is (time, height, width)."""
    total = np.zeros(grid.out_size, np.float32)
    for group in grid.groups():
        for tile in group.tiles:
            y = network(x[tuple(map(slice, tile[:3], tile[:3] + group.size))])
            weights = group.ramps[tile[6]][:, None, None] * group.maps[tile[7]]
            total[tuple(map(slice, tile[3:6], tile[3:6] + y.shape))] += weights * y
    return total


def stand_in(direction):
    """Changes sizes by 4, 4 and 4, and gives other values in every tile."""

    def network(x):
        y = x[::4, ::4, ::4] if direction == "encode" else np.kron(x, np.ones((4, 4, 4), np.float32))[3:]
        return y + np.sin(1000 * x.max())

    return network


@pytest.mark.parametrize("direction", ["encode", "decode"])
def test_random_grids_blend_as_diffusers_does(direction):
    generator, network = np.random.default_rng(0), stand_in(direction)
    for _ in range(12):
        size, frames = generator.integers(2, 7, 2).tolist()
        stride, frame_stride = (int(generator.integers(1, most + 1)) for most in (size, frames))
        model, vae, tiles = tiled("hunyuan-video", size, stride, 4 * frames, 4 * frame_stride)
        model.quant_conv = model.post_quant_conv = model.encoder = model.decoder = torch.nn.Identity()
        setattr(model, f"{direction}r", torch.nn.Identity())
        getattr(model, f"{direction}r").forward = lambda x: torch.tensor(network(x[0, 0].numpy()))[None, None]
        latents = (1, *generator.integers(1, 10, 3).tolist(), 4)
        shape = vae.pixel_shape(latents) if direction == "encode" else latents
        x = random(*shape[1:4])
        theirs = getattr(model, f"_{direction}")(torch.tensor(x)[None, None])
        grid = grid_of(tiles, vae, direction, shape)
        assert_exact(stitched(grid, network, x) if grid else network(x), getattr(theirs, "sample", theirs)[0, 0])


@dataclasses.dataclass(frozen=True)
class SpreadTiles(Tiles):
    """As a family would define tiles that are all of one size, and blended with their neighbours' own values."""

    blends_blended = False

    def spans(self, length, size, stride):
        starts = np.linspace(0, length - size, -(-(length - size) // stride) + 1).astype(int).tolist()
        return [(start, start + size) for start in starts]


def test_a_family_can_lay_and_blend_its_tiles_otherwise():
    z, network = random(1, 9, 12), stand_in("decode")
    grid = grid_of(SpreadTiles(16, 12), checks.abstract("hunyuan-video"), "decode", (1, *z.shape, 4))
    _, rows, columns = grid.inputs
    tiles = [[torch.tensor(network(z[:, slice(*row), slice(*column)])) for column in columns] for row in rows]
    overlaps = ([a[1] - b[0] for a, b in itertools.pairwise(spans)] for spans in grid.outputs[1:])
    h3 = object.__new__(diffusers.AutoencoderKLMiniMaxH3)
    assert_exact(stitched(grid, network, z), h3._stitch_tiles(tiles, *overlaps))


def test_tiles_apply_only_when_asked_for_unless_they_are_part_of_the_model():
    vae, tiles = checks.abstract("flux.1"), Tiles(8)
    vae = reference.with_tiles(vae, tiles)
    assert [vae.spec.chosen_tiles(given) for given in (None, False, True)] == [None, None, tiles]
    always = dataclasses.replace(vae.spec, always_tiled=True)
    assert [always.chosen_tiles(given) for given in (None, False, True)] == [tiles, None, tiles]
    assert grid_of(tiles, vae, "decode", (1, 4, 4, 4)) is None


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
    vae = tiny(name)[1]
    with pytest.raises(ValueError, match=message):
        vae.decode(np.zeros((1,) * (3 + vae.is_video) + (4,), np.float32), tiles=tiles())
