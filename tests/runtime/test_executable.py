"""Executables that the host drives: what they compile, what they keep, and what they leave alone."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.compilation import export_cache, persistent_cache
from jaxvae.compilation.program import Program
from jaxvae.compilation.target import Target
from jaxvae.runtime import dispatch, executable, host_executor
from jaxvae.runtime.call import Call
from jaxvae.runtime.config import Config
from jaxvae.runtime.step import StepFunction
from jaxvae.runtime.weights import flatten
from tests.reference import assert_exact, in_two_steps, mesh, random, random_model, stream, unclamped

Z = 2 * random(1, 8, 2, 5, 4)  # No other file uses this size, so its programs are new.
NETWORK_PROGRAMS = ("lone_step", "prepare_weights", "steady_step")


def decoded(vae, z):
    return np.clip(in_two_steps(vae.decoder, z), -1, 1)


@pytest.fixture(scope="module")
def vae():
    return random_model("wan2.1")


@pytest.fixture(scope="module")
def expected(vae):
    return unclamped(decoded(vae, Z))


def programs_of(vae, frames):
    """The programs of the network in a decode of so many latent frames."""
    call = Call.of(vae.spec, "decode", Z.shape, {})
    (precompiled,) = dispatch.precompile(call, vae, frames, {}, stream=False)
    return [use.program for use in precompiled.executable.uses(with_state=True) if networks([use.program.name])]


def halved(vae):
    return jax.tree.map(lambda weight: np.asarray(weight) / 2, vae)


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled meanwhile."""
    names = []

    def listen(event, duration_secs, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def networks(names):
    return [name for name in names if any(program in name for program in NETWORK_PROGRAMS)]


def test_one_size_compiles_once_and_then_takes_any_length(vae, expected):
    with compilations() as names:
        vae.decode(Z, chunk=2)
    assert len(networks(names)) == 3
    for frames in range(1, 9):
        z = jnp.asarray(Z[:, :frames]) if frames % 3 else Z[:, :frames]
        with compilations() as names:
            y = vae.decode(z, chunk=2)
        assert not networks(names) and len(names) <= 5
        assert_exact(y, expected[:, : 4 * frames - 3])
        with compilations() as names:
            np.testing.assert_array_equal(vae.decode(z, chunk=2), y)
        assert not names
    with compilations() as names:
        assert_exact(np.concatenate(stream(vae.decode_step, Z[:, :7], [1, 2, 4], chunk=2), 1), expected[:, :25])
    assert not networks(names)


@pytest.mark.slow
def test_a_filled_chunk_is_cropped_when_encoding():
    vae, x = random_model("wan2.1"), random(1, 13, 8, 12, 3)
    posterior, moments = vae.encode(jnp.asarray(x), chunk=2), in_two_steps(vae.encoder, x)
    assert_exact(np.concatenate([posterior.mean, posterior.logvar], -1), moments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hunyuan-video-1.5", "cogvideox"])
def test_other_families_take_any_length_too(name):
    vae = random_model(name)
    vae.decode(Z[:, :5])
    with compilations() as names:
        for frames in (3, 7):
            assert_exact(vae.decode(Z[:, :frames]), jax.jit(vae.decode)(Z[:, :frames]))
    assert not networks(names)


def test_compiling_ahead_leaves_nothing_to_compile(vae, expected):
    vae.compile([(1, 17, 8, 20, 3)], as_uint8=True)
    z = jnp.asarray(Z[:, :5])
    with compilations() as names:
        frames = vae.decode(z, as_uint8=True)
    assert not names and frames.dtype == np.uint8
    assert np.abs(np.asarray(frames) - (expected[:, :17] + 1) * 127.5).max() < 0.52


@pytest.mark.parametrize(
    ("shapes", "message"),
    [((1, 5, 8, 8, 3), "list of shapes"), ([(1, 1, 4 * n, 8, 3) for n in range(1, 34)], "32 picture sizes")],
)
def test_mistakes_in_compiling_ahead_are_named(vae, shapes, message):
    with pytest.raises(ValueError, match=message):
        vae.compile(shapes)


def test_eval_shape_compiles_nothing(vae):
    with compilations() as names:
        assert jax.eval_shape(lambda: vae.decode(Z[:, :1, :1])).shape == (1, 1, 4, 20, 3)
    assert not names


def test_a_state_can_be_used_twice(vae, expected):
    _, state = vae.decode_step(Z[:, :1])
    for _ in range(2):
        assert_exact(vae.decode_step(Z[:, 1:3], state)[0], expected[:, 1:9])


def test_a_buffer_may_be_refilled_as_soon_as_a_call_returns(vae, expected):
    raw = np.empty(Z[:, :1].nbytes + 64, np.uint8)  # JAX reads an array in place only if it is aligned.
    buffer = raw[-raw.ctypes.data % 64 :][: Z[:, :1].nbytes].view(np.float32).reshape(Z[:, :1].shape)
    state, frames, scaled = None, [], []
    for i in range(8):
        buffer[...] = Z[:, i : i + 1]
        y, state = vae.decode_step(buffer, state)
        frames.append(y)
        scaled.append(vae.normalize(buffer))
    assert_exact(np.concatenate(frames, 1), expected)
    assert_exact(np.concatenate(scaled, 1), vae.normalize(Z))


@pytest.mark.parametrize("dtype", [">f4", ">f8", "float64", "longdouble"])
def test_other_byte_orders_and_widths_give_the_same_bits(vae, dtype):
    np.testing.assert_array_equal(vae.decode(Z.astype(dtype)), vae.decode(Z))
    np.testing.assert_array_equal(vae.normalize(Z.astype(dtype)), vae.normalize(Z))


def test_new_weights_are_never_served_by_stale_work(vae):
    before = vae.decode(Z[:, :3])
    with compilations() as names:
        after = halved(vae).decode(Z[:, :3])
    assert not names
    assert_exact(after, decoded(halved(vae), Z[:, :3]))
    np.testing.assert_array_equal(vae.decode(Z[:, :3]), before)


def test_prepared_weights_last_as_long_as_the_weights_and_no_longer(vae, monkeypatch):
    own, z = jax.tree.map(jnp.array, vae), Z[:, :3]
    before = own.decode(z)
    calls_made, call = [], Program.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Program, "__call__", lambda self, *x: calls_made.append(self) or call(self, *x))
        np.testing.assert_array_equal(own.decode(z), before)
    ((prepare, (prepared, *_)),) = flatten(own).cache["decode"].items()
    assert calls_made and prepare not in calls_made

    prepared = weakref.ref(prepared)
    nnx.update(own, jax.tree.map(lambda weight: np.asarray(weight) / 2, nnx.state(own)))
    assert prepared() is None
    nnx.update(own, jax.device_put(nnx.state(own)))
    assert_exact(own.decode(z), decoded(halved(vae), z))

    held = [weakref.ref(x) for x in (*jax.tree.leaves(own), *flatten(own).cache["decode"][prepare])]
    del own
    assert not any(reference() is not None for reference in held)


def test_a_repeated_call_runs_before_its_model_is_checked_and_a_stale_run_is_dropped(vae, monkeypatch):
    own, z = jax.tree.map(jnp.array, vae), Z[:, :3]
    before, kept = own.decode(z, as_uint8=True), jax.tree.map(lambda weight: weight, nnx.state(own))
    runs, run = [], executable.Executable.run
    monkeypatch.setattr(executable.Executable, "run", lambda *x: runs.append(1) or run(*x))

    def decode(times):
        runs.clear()
        y = own.decode(z, as_uint8=True)
        assert len(runs) == times
        return y

    np.testing.assert_array_equal(decode(times=1), before)
    nnx.update(own, jax.tree.map(lambda weight: weight / 2, kept))
    np.testing.assert_array_equal(decode(times=2), halved(vae).decode(z, as_uint8=True))
    nnx.update(own, kept)  # A model whose weights are swapped is checked first from then on.
    np.testing.assert_array_equal(decode(times=1), before)


def test_an_error_of_a_stale_run_is_dropped_too(vae):
    own, z = jax.tree.map(lambda weight: weight * jnp.nan, vae), Z[:, :3]
    damaged = jax.tree.leaves(own)
    own.decode(z)
    nnx.update(own, nnx.state(vae))
    np.testing.assert_array_equal(own.decode(z, as_uint8=True), vae.decode(z, as_uint8=True))
    assert np.isnan(damaged[0]).all()


def test_a_warm_call_looks_its_executable_up_and_plans_nothing(vae, monkeypatch):
    before = vae.decode(Z[:, :3])
    monkeypatch.delattr(executable, "scheduler_for")
    np.testing.assert_array_equal(vae.decode(Z[:, :3]), before)
    assert gc.isenabled()


@pytest.mark.parametrize("options", [{}, {"tiles": jaxvae.models.Tiles(8, 4)}])
def test_uint8_refuses_nan(vae, options):
    z = Z[:, :3].copy()
    z[0, 2, 1, 4, 0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinite"):
        vae.decode(z, as_uint8=True, **options)
    _, state = vae.decode_step(z[:, :2], as_uint8=True)
    with pytest.raises(ValueError, match="NaN or infinite"):
        vae.decode_step(z[:, 2:], state, as_uint8=True)


class _Layers(nnx.Module):
    def __init__(self):
        self.inner, self.gain, self.name = nnx.List([nnx.Dict(a=nnx.Param(jnp.array(1.0)))]), jnp.array(2.0), "a"
        self.more = nnx.data([jnp.array(3.0)])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.inner[0]["a"].set_value(jnp.array(5.0)),
        lambda model: model.inner[0]["a"].set_metadata(note="frozen"),
        lambda model: setattr(model.inner[0], "a", nnx.Param(jnp.array(5.0))),
        lambda model: model.inner.append(nnx.Param(jnp.array(5.0))),
        lambda model: setattr(model, "inner", None),
        lambda model: setattr(model, "gain", jnp.array(5.0)),
        lambda model: setattr(model, "name", "b"),
        lambda model: delattr(model, "name"),
        lambda model: model.more.append(jnp.array(5.0)),
    ],
)
def test_any_change_to_a_model_is_seen(change):
    model = _Layers()
    before = flatten(model)
    assert flatten(model).cache is before.cache
    change(model)
    after, (leaves, structure) = flatten(model), jax.tree.flatten(model)
    assert after.cache is not before.cache and after.structure.signature.structure == structure
    assert list(map(id, after.leaves)) == list(map(id, leaves))


def test_a_picture_is_decoded_from_prepared_weights_on_a_gpu(monkeypatch):
    vae, z = random_model("taesd"), random(1, 1, 3, 4)
    expected = jax.jit(lambda vae, z: vae.decoder(z))(vae, z)
    monkeypatch.setattr(Target, "of", lambda _: Target("gpu"))
    assert_exact(vae.decode(z), expected)
    assert flatten(vae).cache["decode"]


def test_the_commands_keep_a_step_for_its_model_and_options_alone(monkeypatch, tmp_path):
    def in_a_new_process(vae, z, **options):
        executable.executable_for.cache_clear()
        monkeypatch.setattr("jaxvae.runtime.step_programs._in_use", {})
        return vae.decode(z, **options)

    monkeypatch.setattr(export_cache, "folder", lambda: tmp_path)
    vae, z = random_model("taesd"), random(1, 1, 2, 4)
    with persistent_cache.exporting_steps():
        y = in_a_new_process(vae, z)
        assert_exact(y, jax.jit(lambda vae, z: vae.decoder(z))(vae, z))
        monkeypatch.setattr(StepFunction, "__call__", lambda *_: 1 / 0)
        np.testing.assert_array_equal(in_a_new_process(vae, z), y)
        spec = dataclasses.replace(vae.spec, config=Config({**vae.config, "act_fn": "silu"}))
        other = jaxvae.VAE(vae.encoder, vae.decoder, spec=spec)
        for model, latents, options in ((vae, z, {"precision": "high"}), (vae, z[:, :, :1], {}), (other, z, {})):
            with pytest.raises(ZeroDivisionError):
                in_a_new_process(model, latents, **options)
    with pytest.raises(ZeroDivisionError):
        in_a_new_process(vae, z)


@pytest.mark.slow
def test_a_change_of_jaxs_settings_traces_anew(vae):
    assert "HIGHEST" not in programs_of(vae, 1)[0].lowered.as_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in programs_of(vae, 1)[0].lowered.as_text()


@pytest.mark.slow
def test_threads_may_share_a_model(vae, expected):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda frames: vae.decode(Z[:, :frames], chunk=3), range(5, 9)))
    for y in results:
        assert_exact(y, expected[:, : y.shape[1]])


@pytest.mark.slow
def test_a_call_runs_where_its_arrays_are_committed(vae, expected):
    device = jax.devices()[3]
    y = vae.decode(jax.device_put(Z, device))
    assert y.devices() == {device} and not vae.decode(Z).committed
    assert_exact(y, expected)


@pytest.mark.slow
def test_filler_on_a_mesh_under_another_ambient_one(vae, expected):
    with jax.set_mesh(mesh(batch=8)):
        y = vae.decode(jnp.asarray(Z[:, :6]), mesh=mesh(time=2, width=2))
    assert_exact(y, expected[:, :21])
    assert y.addressable_shards[0].data.shape == (1, 21, 8, 10, 3)


@pytest.mark.slow
def test_a_program_that_is_dropped_is_freed(vae):
    compiled = [weakref.ref(program.wait()._executable) for program in programs_of(vae, 8)]
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in compiled] == [None] * 3


def test_a_models_kernels_are_packed_once_for_a_call(vae):
    prepare, _, steady = (program.lowered.as_text() for program in programs_of(vae, 8))
    assert "pack" in prepare and "pack" not in steady and "convolution" in steady


def test_running_out_of_memory_offers_tiles(vae):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError) as raised:
        patch.setattr(host_executor.StepLoop, "run", lambda *_: (_ for _ in ()).throw(error))
        vae.decode(Z)
    assert "tiles=" in raised.value.__notes__[0]


@pytest.mark.slow
def test_results_and_states_pass_through_an_exported_program(vae, expected):
    def reloaded(function, *example):
        return jax.export.deserialize(jax.export.export(jax.jit(function))(*example).serialize()).call

    _, state = vae.decode_step(Z[:, :1])
    y, state = reloaded(vae.decode_step, Z[:, 1:2], state)(Z[:, 1:2], state)
    assert_exact(y, expected[:, 1:5])
    assert_exact(vae.decode_step(Z[:, 2:3], state)[0], expected[:, 5:9])
    posterior = reloaded(lambda p: p, jaxvae.models.Posterior(Z, -Z))(jaxvae.models.Posterior(Z, -Z))
    np.testing.assert_array_equal(posterior.logvar, -Z)


def test_a_call_on_the_devices_sends_nothing_to_or_from_the_host():
    vae = random_model("wan2.1")
    z = jax.device_put(random(1, 3, 2, 3, 4))
    expected = vae.decode(z)
    with jax.transfer_guard("disallow_explicit"):
        y = vae.decode(z)
    np.testing.assert_array_equal(y, expected)
