import jax
import numpy as np
import pytest

import jaxvae
from jaxvae.planning import _plan, choose_axes, format_bytes, make_mesh, parse_bytes
from tests.planning.models import abstract_model, random_model
from tests.reference import mesh


@pytest.fixture(scope="module")
def vae():
    return abstract_model("wan2.1")


def test_a_plan_describes_the_call_that_then_runs():
    vae = random_model("wan2.1")
    plan = jaxvae.plan(vae, (1, 1, 16, 24, 3), devices=jax.devices()[2:4])
    assert dict(plan.mesh.shape) == {"width": 2}
    assert list(plan.mesh.devices) == jax.devices()[2:4]
    y = vae.decode(np.zeros(plan.input_shape, np.float32), mesh=plan.mesh, chunk=plan.chunk)
    assert (plan.input_shape, plan.output_shape) == ((1, 1, 4, 6, 4), y.shape)
    assert plan.output_bytes == y.addressable_shards[0].data.nbytes == y.nbytes // 2
    assert plan.weight_bytes == sum(weight.nbytes for weight in jax.tree.leaves(vae))
    assert plan.memory_bytes > plan.weight_bytes + plan.input_bytes + plan.output_bytes
    assert plan.exchanged_bytes > 0
    assert "width=2" in str(plan)


def test_exchanges_follow_the_length_and_a_stream_s_memory_does_not(vae):
    def plan(frames, **options):
        return jaxvae.plan(vae, (1, frames, 16, 16, 3), direction="encode", mesh=mesh(height=2), **options)

    whole, streamed, long = plan(41), plan(41, stream=True), plan(4_000_001, stream=True)
    # One program with a loop of ten trips, against ten calls of a program without one.
    assert whole.exchanged_bytes == pytest.approx(streamed.exchanged_bytes, rel=0.1)
    assert long.exchanged_bytes == pytest.approx(100_000 * streamed.exchanged_bytes, rel=0.1)
    assert long.memory_bytes == streamed.memory_bytes
    assert (whole.state_bytes, long.output_shape) == (0, (1, 1_000_001, 4, 4, 4))
    assert long.state_bytes > 0


@pytest.mark.slow
def test_a_budget_gives_the_largest_chunk_that_fits(vae):
    shape = (1, 9, 64, 64, 3)
    roomy = jaxvae.plan(vae, shape, direction="encode", memory="1GiB")
    tight = jaxvae.plan(vae, shape, direction="encode", memory=roomy.memory_bytes - 1)
    assert (roomy.chunk, tight.chunk) == (2, 1)


@pytest.mark.slow
def test_a_size_that_no_machine_holds_can_be_planned(vae):
    plan = jaxvae.plan(vae, (1, 400_001, 1024, 1024, 3))
    assert plan.output_bytes == 400_001 * 1024 * 1024 * 3 * 4
    assert plan.working_bytes < plan.output_bytes / 1000
    assert plan.exchanged_bytes == 0


@pytest.mark.parametrize(
    ("frames", "memory", "chunk"), [(401, 100, 1), (401, 799, 4), (401, "1GiB", 16), (13, "1GiB", 2), (1, "1GiB", 1)]
)
def test_the_search_for_a_chunk(vae, monkeypatch, frames, memory, chunk):
    tried = []

    def measure(call, *_):
        tried.append(call.chunk)
        return _plan.Plan("decode", (), (), None, tried[-1], 0, 0, 0, 0, 100 * tried[-1], 0)

    monkeypatch.setattr(_plan, "_measure", measure)
    assert jaxvae.plan(vae, (1, frames, 8, 8, 3), memory=memory).chunk == chunk
    assert len(tried) <= 3
    with pytest.raises(
        ValueError, match=r"takes 100 Bytes on each device, over the budget of 99 Bytes.*tiles=.*smaller picture"
    ):
        jaxvae.plan(vae, (1, frames, 8, 8, 3), memory=99)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 31, 8, 8, 3), {}, "29 or 33"),
        ((1, 1, 2, 2, 4), {}, "takes pixels of shape"),
        ((1, 1, 8, 8, 3), {"direction": "both"}, "direction='both'"),
        ((1, 1, 8, 8, 3), {"devices": 4}, "list of devices"),
        ((1, 1, 8, 8, 3), {"mesh": "auto", "split": {"height": "x"}}, "automatic mesh"),
        ((1, 1, 8, 8, 3), {"mesh": "height=2"}, "is not a mesh"),
        ((1, 1, 8, 8, 3), {"memory": "lots"}, "not an amount of memory"),
        ((1, 9, 8, 8, 3), {"chunk": -1, "stream": True}, "chunk=-1"),
    ],
)
def test_mistakes_are_named(vae, shape, options, message):
    with pytest.raises(ValueError, match=message):
        jaxvae.plan(vae, shape, **options)


@pytest.mark.parametrize(
    ("latent", "devices", "axes"),
    [
        ((1, 90, 160), 1, {}),
        ((1, 90, 160), 8, {"height": 2, "width": 4}),
        ((1, 160, 90), 3, {"height": 3}),
        ((1, 64, 64), 2, {"height": 2}),
        ((8, 64, 64), 8, {"batch": 8}),
        ((2, 64, 64), 8, {"batch": 2, "height": 2, "width": 2}),
        ((1, 1, 1), 8, {}),
    ],
)
def test_the_automatic_mesh(latent, devices, axes):
    assert choose_axes(*latent, devices) == axes


def test_one_device_needs_a_mesh_only_if_it_is_not_the_default():
    assert make_mesh({"height": 1}, jax.devices()) is None
    assert list(make_mesh({}, jax.devices()[3:]).devices) == [jax.devices()[3]]


def test_amounts_of_memory():
    assert [parse_bytes(text) for text in ("7", "1.5 GiB", "800mb", "2K")] == [7, 3 * 2**29, 8 * 10**8, 2048]
    assert [format_bytes(size) for size in (0, 1023, 1024, 3 * 2**29)] == [
        "0 Bytes",
        "1023 Bytes",
        "1.0 KiB",
        "1.5 GiB",
    ]


def test_another_model_is_pointed_to_what_takes_it():
    with pytest.raises(ValueError, match=r"not a Chain.*jaxvae.VAE\(encoder, decoder.*jaxvae.shard"):
        jaxvae.plan(jaxvae.nn.Chain(), (1, 1, 8, 8, 3))
