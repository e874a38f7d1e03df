"""Which of the released models' layers take Winograd over two axes on an H100, where time is set against memory."""

import pytest

from jaxvae.kernels.conv import choose
from tests.kernels import interpreter
from tests.kernels.cases import H100, NORM, case, needs_mosaic_gpu

pytestmark = [needs_mosaic_gpu, pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")]


def takes_two_axes(layer, implementation="mosaic_gpu"):
    return type(choose(layer.problem("bfloat16", H100), implementation).method).__name__ == "TwoAxes"


def test_large_transformed_arrays_need_a_large_gain():
    assert takes_two_axes(case(1, 8, 352, 640, 512, 256, norm=NORM))
    assert takes_two_axes(case(1, 8, 240, 720, 256, 128, bounded=True, needs_moments=True))
    assert not takes_two_axes(case(1, 8, 480, 720, 256, 128, bounded=True, needs_moments=True))


def test_a_large_picture_and_the_triton_back_end_spare_the_memory():
    assert not takes_two_axes(case(1, 1, 1024, 1024, 512, 512, time_taps=1, bounded=True))
    assert not takes_two_axes(case(1, 8, 352, 640, 384, 384, norm=NORM), "triton")


def test_no_array_passes_32_bits():
    assert not takes_two_axes(case(1, 8, 368, 640, 512, 256, norm=NORM))


def test_a_small_wide_layer_needs_enough_pixels_to_pay_for_its_filters():
    assert takes_two_axes(case(1, 2, 44, 80, 1024, 1024, norm=NORM))
    assert not takes_two_axes(case(1, 2, 30, 52, 1024, 1024, norm=NORM))
