"""What each private name of JAX and Triton is relied on for, and that the model runs without it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvae
from jaxvae.compilation import jax_internals
from jaxvae.compilation.hoist import hoist
from jaxvae.compilation.target import default_target
from jaxvae.compilation.triton_assembly import assemble_when_compiled
from tests.kernels.cases import H100
from tests.reference import assert_exact, in_two_steps, mesh, random, random_model

X = np.arange(3, dtype=np.float32)


@pytest.mark.parametrize("has_private_name", [True, False])
def test_the_tracing_settings_change_with_the_precision_and_come_back(monkeypatch, has_private_name):
    assert jax_internals._trace_context is not None
    if not has_private_name:
        monkeypatch.setattr(jax_internals, "_trace_context", None)
    before = jax_internals.tracing_settings()
    with jax.default_matmul_precision("highest"):
        assert jax_internals.tracing_settings() != before
    assert hash(jax_internals.tracing_settings()) == hash(before)


def test_clearing_traces_empties_that_cache_and_leaves_a_callers_programs_compiled():
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    traces = []
    theirs = jax.jit(lambda x: traces.append(1) or x + 1)
    theirs(X)
    assert trace_to_jaxpr.cache_info().currsize > 0
    jax_internals.clear_traces()
    assert trace_to_jaxpr.cache_info().currsize == 0
    theirs(X)
    assert len(traces) == 1


def test_tracing_is_told_from_running_even_with_no_traced_argument():
    seen = []
    jax.eval_shape(lambda: seen.append(jax_internals.is_tracing()))
    assert seen == [True] and not jax_internals.is_tracing()


def test_varying_axes_are_those_that_split_a_value():
    seen, devices = [], mesh(rows=2)

    def look(split, whole):
        seen.extend(map(jax_internals.varying_axes, (split, whole)))

    split = jax.device_put(np.zeros(2), jax.NamedSharding(devices, jax.P("rows")))
    jax.eval_shape(jax.shard_map(look, mesh=devices, in_specs=(jax.P("rows"), jax.P()), out_specs=None), split, X)
    assert seen == [{"rows"}, set()]


def repeat(weight, x):
    prepare, step, _ = hoist(lambda weight, x: x * jnp.exp(weight) + jnp.ones(3), weight, x)
    prepared = prepare(weight)
    return jax.lax.fori_loop(0, 2, lambda _, x: step(weight, prepared, x), x)


def test_work_on_the_weights_leaves_the_steps():
    *outside, loop = jax.make_jaxpr(repeat)(0.5, X).eqns
    assert "exp" in str(outside) and "exp" not in str(loop)
    assert_exact(jax.grad(lambda weight: repeat(weight, X).sum())(0.5), 6 * np.e + 3 * np.e**0.5)


def test_a_model_runs_when_every_private_name_has_moved(monkeypatch):
    vae, z = random_model("wan2.1"), random(1, 3, 1, 7, 4)
    expected = jnp.clip(in_two_steps(vae.decoder, z), -1, 1)
    assert jax_internals._private("jax._src.config:no_such_name") is None
    monkeypatch.setattr(jax_internals, "_trace_context", None)
    monkeypatch.setattr(jax_internals, "_clear_traces", None)
    monkeypatch.setattr("jaxvae.runtime.step_programs.KEPT_STEPS", 1)
    monkeypatch.delattr("jax.interpreters.partial_eval.dce_jaxpr")
    assert_exact(vae.decode(z), expected)


def test_triton_is_spared_importing_pytorch_and_keeps_its_cache_folder(tmp_path):
    pytest.importorskip("jax_triton")
    (tmp_path / "torch.py").write_text("print('imported')\nTensor = object")
    script = """
import os, jaxvae.compilation.triton_launch
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
print(native_specialize_impl(BaseBackend, 2, False, False, True)[0], os.environ["TRITON_CACHE_DIR"])
import torch
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "TRITON_CACHE_DIR": "mine"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["i32", "mine", "imported"]


@pytest.mark.parametrize(("version", "call"), [("0.11.2", "triton_kernel_call_ffi"), ("9.9", "triton_kernel_call")])
def test_tritons_call_is_redirected_only_where_that_has_been_tested(monkeypatch, version, call):
    x = jax.ShapeDtypeStruct((3,), np.float32)
    kernel = jax.ffi.ffi_call("triton_kernel_call", x, custom_call_api_version=2, legacy_backend_config="described")
    program = jax.jit(kernel).lower(x)
    monkeypatch.setattr("jaxvae.compilation.versions.installed", lambda _: version)
    assemble_when_compiled(program, H100)
    assert f"@{call}(" in program.as_text() and ('opaque = "described"' in program.as_text()) == call.endswith("ffi")


@pytest.mark.gpu
def test_a_redirected_triton_call_gives_the_same_values():
    from jaxvae.kernels.cat_pad import causal_cat_pad

    if default_target().architecture != "Hopper":
        pytest.skip("needs a Hopper GPU")
    x = random(1, 2, 3, 4, 8)
    lowered = jax.jit(lambda x: causal_cat_pad(x, None, (2, 1, 1), implementation="triton")).lower(x)
    assemble_when_compiled(lowered, default_target())
    assert "triton_kernel_call_ffi" in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(x), np.pad(x, ((0, 0), (2, 0), (1, 1), (1, 1), (0, 0))))


def test_no_other_package_imports_a_private_module_of_theirs():
    root = Path(jaxvae.__file__).parent
    sources = [
        path for path in (*root.rglob("*.py"), *(root / "kernels").rglob("*.py")) if "compilation" not in path.parts
    ]
    private = re.compile(r"\b(jax|jaxlib|flax|nnx|triton|jax_triton)(\.\w+)*\.(_[a-z]|_C\b|interpreters)|unittest")
    assert (
        len(sources) > 100
        and [
            path
            for path in sources
            if private.search(path.read_text().replace("jaxvae.", "").replace("conv.triton", ""))
        ]
        == []
    )
