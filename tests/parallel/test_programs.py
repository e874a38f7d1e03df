"""What the compiled programs of a sharded Wan send and hold. Nothing here is run, so the videos can be large."""

import functools

import jax
import pytest
from flax import nnx
from jax import NamedSharding, P

from jaxvae.models import build
from tests import reference
from tests.parallel.helpers import EXPLICIT, collectives, make_mesh

WIDTH, CHANNELS = 16, 4  # Of the latents; the pixels are 4 times as wide and high.


@functools.cache
def abstract_wan():
    return jax.eval_shape(lambda: build(reference.config("wan2.1") | {"base_dim": 8}, rngs=nnx.Rngs(0)))


@functools.cache
def compiled(direction, frames, rows, devices, *, backward=False, arrives="split"):
    """`frames` and `rows` count latents."""
    mesh, vae = make_mesh(EXPLICIT, height=devices), abstract_wan()
    shape = (1, frames, rows, WIDTH, CHANNELS)
    shape = shape if direction == "decode" else vae.pixel_shape(shape)
    spec = {"split": P(None, None, None if shape[2] % devices else "height"), "by width": P(None, None, None, "height")}

    def forward(vae, x):
        y = getattr(vae, direction)(x, mesh=mesh)
        return y if direction == "decode" else y.mean

    function = jax.grad(lambda vae, x: (forward(vae, x) ** 2).sum(), (0, 1)) if backward else forward
    x = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec[arrives]))
    return jax.jit(function).lower(vae, x).compile()


def working_memory(program):
    return program.memory_analysis().temp_size_in_bytes


def assert_gathers_no_full_resolution_activation(program, rows):
    """The attention's keys, at latent resolution, may be gathered; nothing else may have all its rows and columns."""
    moved = collectives(program)
    assert any(c.kind == "collective-permute" for c in moved)
    assert any(c.kind == "all-gather" for c in moved)
    upsampled = {scale * size for scale in (2, 4) for size in (rows, -(-rows // 4) * 4)}
    assert not [c for c in moved if upsampled & set(c.shape) and c.size >= 4 * rows * WIDTH]
    attention_channels, frames = 16, 3
    assert max(c.size for c in moved if c.kind == "all-gather") <= frames * (rows + 3) * WIDTH * attention_channels


def test_the_decoder_gathers_no_full_resolution_activation():
    assert_gathers_no_full_resolution_activation(compiled("decode", 3, 50, 4), 50)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("direction", "options"),
    [
        ("encode", {"arrives": "by width"}),
        ("decode", {"backward": True}),
    ],
    ids=str,
)
def test_nor_do_the_other_programs(direction, options):
    assert_gathers_no_full_resolution_activation(compiled(direction, 3, 50, 4, **options), 50)


def test_working_memory_falls_with_the_mesh():
    assert working_memory(compiled("decode", 3, 50, 4)) < 0.35 * working_memory(compiled("decode", 3, 50, 1))


def test_working_memory_is_flat_in_length():
    short, long = (compiled("decode", frames, 50, 4) for frames in (3, 31))
    latents = 31 * 13 * WIDTH * CHANNELS * 4  # A device may keep a copy of its share.
    assert working_memory(long) <= 1.02 * working_memory(short) + latents


@pytest.mark.slow
def test_remat_bounds_the_memory_of_the_backward_pass():
    one_stage = reference.config("wan2.1") | {"base_dim": 8, "dim_mult": [1], "temperal_downsample": []}
    vae = jax.eval_shape(lambda: build(one_stage, rngs=nnx.Rngs(0)))

    def memory(frames, remat):
        gradient = jax.jit(jax.grad(lambda vae, z: (vae.decode(z, remat=remat) ** 2).sum(), (0, 1)))
        z = jax.ShapeDtypeStruct((1, frames, 8, WIDTH, CHANNELS), "float32")
        return working_memory(gradient.lower(vae, z).compile())

    short, long = memory(9, remat=True), memory(65, remat=True)
    assert long < 2.5 * short
    assert long < 0.2 * memory(65, remat=False)
