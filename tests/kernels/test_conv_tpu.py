"""The TPU's formulation of the convolution, run on a CPU. The shared suite's pictures are too small to be cut."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.attention import attention
from jaxvae.kernels.conv import back_end_for, choose
from jaxvae.kernels.conv.tpu import TPU, Strips
from jaxvae.kernels.conv.xla import XLA
from tests.kernels import cases, suite
from tests.kernels.cases import H100, NORM, case

pytestmark = pytest.mark.skipif(default_target().platform == "gpu", reason="needs a CPU or a TPU")

V5E, V6E = Target("tpu", generation="v5e"), Target("tpu", generation="v6e")
HEIGHT, WIDTH = 2, 3
BLOCK = {"norm": NORM, "residual": True, "precision": "highest"}
UPSAMPLER = {"upsample": True, "time_taps": 1, "next_norm": NORM, "residual": True, "precision": "highest"}
HALOS = {"halos": (1, 1)}

CUT = {
    "rows": (case(1, 3, 64, 5, 3, 4, **BLOCK), Strips(HEIGHT, 8)),
    "columns, as the rows are uneven": (case(1, 1, 67, 72, 3, 4, **BLOCK), Strips(WIDTH, 8)),
    "two samples": (case(2, 2, 36, 3, 3, 4, lead=1, **BLOCK), Strips(HEIGHT, 4)),
    "three samples": (case(3, 2, 2, 64, 3, 4, **BLOCK), Strips(WIDTH, 8)),
    "rows with halos": (case(4, 2, 16, 3, 3, 4, **HALOS, **BLOCK), Strips(HEIGHT, 2)),
    "one halo": (case(2, 2, 32, 3, 3, 4, halos=(0, 1), padding=((0, 0), (1, 0), (1, 1)), **BLOCK), Strips(HEIGHT, 4)),
    "columns with halos": (case(2, 2, 32, 32, 3, 4, **HALOS, **BLOCK), Strips(WIDTH, 4)),
    "upsampled rows": (case(2, 2, 32, 3, 4, 3, **UPSAMPLER), Strips(HEIGHT, 4)),
    "upsampled columns with halos": (case(1, 2, 3, 64, 4, 3, **HALOS, **UPSAMPLER), Strips(WIDTH, 8)),
}

LEFT_TO_XLA = {
    "uneven both ways": case(1, 2, 67, 70, 3, 4, norm=NORM),
    "thin": case(1, 2, 56, 56, 3, 4, norm=NORM),
    "a full batch": case(9, 2, 64, 64, 3, 4, norm=NORM),
    "an image": case(1, 1, 64, 64, 3, 4, time_taps=1, norm=NORM),
    "no norm": case(1, 2, 64, 64, 3, 4),
    "normed beforehand": case(1, 2, 64, 64, 3, 4, norm=NORM, normed=True),
    "no border": case(1, 2, 64, 64, 3, 4, norm=NORM, padding=cases.VALID),
    "strided": case(1, 2, 64, 64, 3, 4, norm=NORM, strides=(1, 2, 2)),
}


@pytest.mark.parametrize("name", CUT)
def test_matches_the_reference(name):
    problem_case, strips = CUT[name]
    choice = choose(problem_case.problem("float32", V5E))
    assert choice.method.strips == strips
    cases.check(problem_case, choice, "float32")


@pytest.mark.parametrize("name", ["rows with halos", "upsampled columns with halos"])
def test_gradients_inside_shard_map(name):
    suite.check_gradients(TPU, CUT[name][0])


def test_vmap():
    suite.check_vmap(TPU, CUT["two samples"][0])


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_leaves_to_xla(name):
    assert choose(LEFT_TO_XLA[name].problem("bfloat16", V6E)).back_end is XLA


def test_is_the_default_on_a_tpu_alone():
    assert back_end_for(V5E, "bfloat16") is back_end_for(V6E, "float32") is TPU
    assert back_end_for(Target("cpu"), "float32") is XLA
    assert back_end_for(Target("cpu"), "float32", "tpu") is TPU
    with pytest.raises(ValueError, match="'tpu' needs a TPU"):
        back_end_for(H100, "bfloat16", "tpu")


def test_the_picture_stays_in_strips_between_layers():
    def layer(before, after):
        return nn.Chain(nn.RMSNorm(before, silu=True), nn.CausalConv(before, after, rngs=nnx.Rngs(0)))

    model = nn.Chain(layer(2, 5), nn.Residual(layer(5, 5), layer(5, 5)), layer(5, 7))
    run = jax.jit(jaxvae.shard(model, implementation="tpu"))
    text = run.lower(np.zeros((1, 4, 72, 11, 2), np.float32)).compile().as_text()
    widths_of_transposes = set(re.findall(r"\[[\d,]*,(\d+)\]\S* transpose\(", text))
    assert widths_of_transposes == {"2", "7"}


def test_attention_over_a_480p_frame_has_no_loop():
    """The TPU compiler's estimates count a loop's body once."""
    frame = jax.ShapeDtypeStruct((1, 60 * 104, 384), "bfloat16")
    assert "stablehlo.while" not in jax.jit(attention).lower(frame, frame, frame).as_text()
