"""The benchmark of the TPU compiler's estimates, as far as it runs without that compiler."""

import jax
import pytest
from flax import nnx

import jaxvae
from benchmarks.tpu_cycles import cycles_by_operation, steady_step
from tests import reference

PROGRAM = """ENTRY main {
  a = bf16[8] parameter(0)
  b = bf16[8] fusion(a), metadata={op_name="jit(f)/in/conv_general_dilated"}, backend_config={"estimated_cycles":"70"}
  c = bf16[8] fusion(b), metadata={op_name="jit(f)/up/conv_general_dilated"}, backend_config={"estimated_cycles":"500"}
  d = bf16[8] copy(c), backend_config={"estimated_cycles":"3"}
"""


def test_estimates_are_summed_by_operation():
    assert cycles_by_operation(PROGRAM) == {"conv_general_dilated": 570, "unnamed": 3}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PROGRAM.replace("estimated_cycles", "cost"), 'no "estimated_cycles"'),
        (PROGRAM + "  e = bf16[8] while(d)", "1 loops"),
        (PROGRAM + '  e = bf16[8] custom-call(d), custom_call_target="tpu_custom_call"', "1 kernels"),
    ],
)
def test_an_incomplete_count_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        cycles_by_operation(text)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "direction", "frames"), [("wan2.1", "decode", 4), ("ltx-2", "encode", 1)])
def test_the_step_stands_for_one_latent_frame(name, direction, frames):
    vae = jax.eval_shape(lambda: jaxvae.models.build(reference.config(name), dtype="bfloat16", rngs=nnx.Rngs(0)))
    step = steady_step(vae, direction, (48, 128), jax.devices()[:2], "tpu")
    assert jax.tree.leaves(step.out_info)[0].shape[1] == frames
