"""Steps that the host drives: what they compile, what they keep, and what they leave alone."""

import concurrent.futures
import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.kernels import shelf
from jaxvae.models import _flat, _jax_caches, _programs, _route, _steppers, calls, traces
from jaxvae.models._hoist import hoist
from jaxvae.models._network import Finish, Network
from jaxvae.models.config import Config
from tests import reference
from tests.models.checks import decoded, encoded, stream
from tests.reference import assert_exact, mesh, random, tiny

Z = 2 * random(1, 8, 2, 5, 4)  # No other file uses this size, so its programs are new.
NETWORK_PROGRAMS = ("lone_step", "prepare_weights", "steady_step")


@pytest.fixture(scope="module")
def vae():
    return tiny("wan2.1")[1]


@pytest.fixture(scope="module")
def expected():
    return decoded(tiny("wan2.1")[0], Z)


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


def is_network(program):
    return bool(networks([program._lowered.as_text().partition("\n")[0]]))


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
    model, vae = tiny("wan2.1")
    x = random(1, 13, 8, 12, 3)
    posterior, (mean, logvar) = vae.encode(jnp.asarray(x), chunk=2), encoded(model, x)
    assert_exact(posterior.mean, mean)
    assert_exact(posterior.logvar, logvar)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hunyuan-video-1.5", "cogvideox"])
def test_other_families_take_any_length_too(name):
    model, vae = tiny(name)
    vae.decode(Z[:, :5])
    with compilations() as names:
        for frames in (3, 7):
            assert_exact(vae.decode(Z[:, :frames]), decoded(model, Z[:, :frames]))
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
    halved = jax.tree.map(lambda weight: np.asarray(weight) / 2, vae)
    with compilations() as names:
        after = halved.decode(Z[:, :3])
    assert not names
    assert_exact(after, decoded(_halved(tiny("wan2.1")[0]), Z[:, :3]))
    np.testing.assert_array_equal(vae.decode(Z[:, :3]), before)


def test_prepared_weights_last_as_long_as_the_weights_and_no_longer(vae, monkeypatch):
    own, z = jax.tree.map(jnp.array, vae), Z[:, :3]
    before = own.decode(z)
    calls_made, call = [], _programs.Program.__call__
    with monkeypatch.context() as patch:
        patch.setattr(_programs.Program, "__call__", lambda self, *x: calls_made.append(self) or call(self, *x))
        np.testing.assert_array_equal(own.decode(z), before)
    ((prepare, (prepared, *_)),) = _flat.flatten(own).derived["decode"].items()
    assert calls_made and prepare not in calls_made

    prepared = weakref.ref(prepared)
    nnx.update(own, jax.tree.map(lambda weight: np.asarray(weight) / 2, nnx.state(own)))
    assert prepared() is None
    nnx.update(own, jax.device_put(nnx.state(own)))
    assert_exact(own.decode(z), decoded(_halved(tiny("wan2.1")[0]), z))

    held = [weakref.ref(x) for x in (*jax.tree.leaves(own), *_flat.flatten(own).derived["decode"][prepare])]
    del own
    assert not any(reference() is not None for reference in held)


def test_a_repeated_call_starts_before_it_is_checked_and_a_wrong_start_is_dropped(vae, monkeypatch):
    own, z = jax.tree.map(jnp.array, vae), Z[:, :3]
    before, kept = own.decode(z), jax.tree.map(lambda weight: weight, nnx.state(own))
    events, run, flatten = [], _route.Route.run, calls.flatten
    monkeypatch.setattr(_route.Route, "run", lambda *x: events.append("run") or run(*x))
    monkeypatch.setattr(calls, "flatten", lambda model: events.append("check") or flatten(model))

    def decode(*order, **options):
        events.clear()
        y = own.decode(z, **options)
        assert tuple(events) == order
        return y

    np.testing.assert_array_equal(decode("run", "check"), before)
    with monkeypatch.context() as patch:  # The same model and options, and yet other programs.
        patch.setattr("jaxvae.models._call.Finish", lambda *_: Finish(as_uint8=True))
        assert decode("run", "check", "run").dtype == np.uint8
    np.testing.assert_array_equal(decode("run", "check", "run"), before)
    nnx.update(own, jax.tree.map(lambda weight: weight / 2, kept))
    assert_exact(decode("run", "check", "run"), decoded(_halved(tiny("wan2.1")[0]), z))
    nnx.update(own, kept)  # A model whose weights are swapped is not guessed at again.
    for _ in range(2):
        np.testing.assert_array_equal(decode("check", "run"), before)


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
    before = _flat.flatten(model)
    assert _flat.flatten(model).derived is before.derived
    change(model)
    after, (leaves, structure) = _flat.flatten(model), jax.tree.flatten(model)
    assert after.derived is not before.derived and after.structure == structure
    assert list(map(id, after.leaves)) == list(map(id, leaves))


def test_a_picture_is_decoded_from_prepared_weights_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_steppers, "_is_quick", lambda *_: True)
    (model, vae), z = tiny("taesd"), random(1, 1, 3, 4)
    assert_exact(vae.decode(z), decoded(model, z))
    assert _flat.flatten(vae).derived["decode"]


def test_the_commands_keep_a_step_for_its_model_and_options_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(shelf, "folder", lambda: tmp_path)
    monkeypatch.setattr(_route, "stepper_for", _steppers.stepper_for.__wrapped__)  # As in a new process each time.
    (model, vae), z = tiny("taesd"), random(1, 1, 2, 4)
    with traces.keeping_traces():
        y = vae.decode(z)
        assert_exact(y, decoded(model, z))
        monkeypatch.delattr(Network, "step")
        np.testing.assert_array_equal(vae.decode(z), y)
        other = jax.tree.map(lambda weight: weight, vae)
        other.config = Config({**vae.config, "act_fn": "silu"})
        for call in (lambda: vae.decode(z, precision="high"), lambda: vae.decode(z[:, :, :1]), lambda: other.decode(z)):
            with pytest.raises(AttributeError, match="step"):
                call()
    with pytest.raises(AttributeError, match="step"):
        vae.decode(z)


@pytest.mark.slow
def test_a_change_of_jaxs_settings_traces_anew(vae):
    def text():
        (rehearsal,) = calls.rehearse(vae, "decode", Z[:, :1].shape, stream=False, options={})
        return rehearsal.uses[0].program._lowered.as_text()

    assert "HIGHEST" not in text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in text()


@pytest.mark.slow
def test_threads_may_share_a_model(vae, expected):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda frames: vae.decode(Z[:, :frames], chunk=3), range(5, 9)))
    for y in results:
        assert_exact(y, expected[:, : y.shape[1]])


def _halved(model):
    other = type(model).from_config(model.config).requires_grad_(False)
    other.load_state_dict({name: tensor / 2 for name, tensor in model.state_dict().items()})
    return other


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
    (rehearsal,) = calls.rehearse(vae, "decode", Z.shape, stream=False, options={})
    compiled = [weakref.ref(use.program.wait()._executable) for use in rehearsal.uses if is_network(use.program)]
    del rehearsal
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in compiled] == [None] * 3


def test_forgetting_traces_leaves_a_callers_programs_compiled():
    theirs = jax.jit(lambda x: x + 1)
    theirs(Z)
    assert _jax_caches.trace_to_jaxpr.cache_info().currsize > 0
    _jax_caches.forget_traces()
    assert _jax_caches.trace_to_jaxpr.cache_info().currsize == 0
    with compilations() as names:
        theirs(Z)
    assert not names


def test_work_on_the_weights_leaves_the_steps():
    def repeat(weight, x):
        prepare, step, _ = hoist(lambda weight, x: x * jnp.exp(weight) + jnp.ones(3), weight, x)
        prepared = prepare(weight)
        return jax.lax.fori_loop(0, 2, lambda _, x: step(weight, prepared, x), x)

    x = np.arange(3, dtype=np.float32)
    *outside, loop = jax.make_jaxpr(repeat)(0.5, x).eqns
    assert "exp" in str(outside)
    assert "exp" not in str(loop)
    assert_exact(jax.grad(lambda weight: repeat(weight, x).sum())(0.5), 6 * np.e + 3 * np.e**0.5)
    with pytest.raises(RuntimeError, match="a step traced for"):
        hoist(jnp.multiply, x, x).step(x, [], x[:2])


def test_a_models_kernels_are_packed_once_for_a_call(vae):
    (rehearsal,) = calls.rehearse(vae, "decode", Z.shape, stream=False, options={})
    prepare, _, steady = (use.program._lowered.as_text() for use in rehearsal.uses if is_network(use.program))
    assert "pack" in prepare and "pack" not in steady and "convolution" in steady


def test_running_out_of_memory_offers_tiles(vae):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError) as raised:
        patch.setattr(_route.Route, "run", lambda *_: (_ for _ in ()).throw(error))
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
    _, vae = reference.tiny("wan2.1")
    z = jax.device_put(reference.random(1, 3, 2, 3, 4))
    expected = vae.decode(z)
    with jax.transfer_guard("disallow_explicit"):
        y = vae.decode(z)
    np.testing.assert_array_equal(y, expected)
