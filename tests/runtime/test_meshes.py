"""A pass through the whole library that needs no PyTorch, so that CI can repeat it on the newest JAX."""

import re

import jax
import numpy as np
import pytest

from jaxvae.families import abstract_model
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.kernels.cases import H100, needs_mosaic_gpu
from tests.reference import assert_exact, mesh, random


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the other tests cover this JAX against PyTorch")
def test_a_mesh_gives_one_devices_values_and_gradients():
    vae = abstract_model(reference.config("wan2.1"))
    vae = jax.tree.map(lambda x: 0.2 * random(*x.shape, seed=x.size), vae)
    z = random(1, 5, 3, 2, 4)

    def run(**options):
        y, backward = jax.vjp(lambda z: vae.decode(z, **options), z)
        return np.asarray(y), np.asarray(backward(y)[0])

    jax.tree.map(assert_exact, run(mesh=mesh(time=2, height=2)), run())


@needs_mosaic_gpu
@pytest.mark.slow
def test_a_sharded_decode_lowers_with_the_hopper_kernel_doing_the_work(monkeypatch):
    methods, plan = [], HOPPER.plan
    monkeypatch.setattr(_entry, "_target", lambda *_: H100)
    monkeypatch.setattr(HOPPER, "plan", lambda problem: methods.append(plan(problem)) or methods[-1])
    z = jax.ShapeDtypeStruct((1, 21, 90, 160, 16), "bfloat16")
    vae = abstract_model(reference.config("wan2.1", True), dtype="bfloat16")
    traced = jax.jit(lambda vae, z: vae.decode(z, mesh=mesh(height=8))).trace(vae, z)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu_v2" in text
    operands = re.findall(r": tensor<(\w+)>", "".join(re.findall(r"sdy\.manual_computation.*", text)))
    assert operands and not [shape for shape in operands if "0" in shape.split("x")], "These crash Shardy."
    *heavy, last = (method for method in methods if method and method.problem.taps == (3, 3, 3))
    assert len(heavy) == 29 and type(last).__name__ == "Projected"
    own = [method for method in heavy if type(method).__name__ not in ("TwoAxes", "ImplicitGemm")]
    assert len(own) >= 12 and all(method.kernel.conv.halos for method in own)
