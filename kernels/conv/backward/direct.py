"""A convolution's two gradients, for its `picture`: `[above, [history, norm(x)], below]` without the zeros round it.

Nearest upsampling before a 3x3 kernel is the transpose of a stride of 2 with a 4x4 kernel, whose taps are the sums of
neighbouring ones::

    k0 | k0 + k1 | k1 + k2 | k2
"""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxvae.kernels.conv.backward import products
from jaxvae.kernels.conv.backward.products import Kernel
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.problem import Operands, Problem, Weights


def picture_gradient(problem: Problem, cotangent: Video, kernel: Kernel, start: Sequence[int], part: Video) -> Video:
    """For the `part` of the picture whose first frame, row and column are `start`."""
    stride = 2 if problem.upsample else 1
    origin = [scale * (first + before) for scale, first, (before, _) in _along_axes(problem, start)]
    if problem.upsample:
        for axis in 1, 2:
            kernel = _padded(kernel, axis, (0, 1)) + _padded(kernel, axis, (1, 0))
    return products.transposed_conv(
        problem.target, cotangent, kernel, part.shape[1:4], origin, stride=stride, hops=problem.strides
    )


def mirrored(problem: Problem, cotangent: Video, kernel: Kernel) -> Video:
    """The gradient of `x` where the picture keeps its size: the same convolution run backwards, by Hopper's kernel.

    The zeros then come after the cotangent, which therefore poses as the history.
    """
    from jaxvae.kernels.conv.hopper.methods import Direct  # Pallas takes a while to import.

    flipped = jnp.flip(kernel, (0, 1, 2)).swapaxes(3, 4)
    method = Direct.of(Problem(problem.positions, flipped.shape, problem.dtype, problem.target), wants_norm=False)
    zeros = jnp.zeros((len(cotangent), problem.taps[0] - 1, *cotangent.shape[2:]), cotangent.dtype)
    operands = Operands(zeros, cotangent) if zeros.size else Operands(cotangent)
    raw = method.run(operands, method.pack(Weights(flipped))).raw
    assert raw is not None
    return raw


def kernel_gradient(problem: Problem, picture: Video, cotangent: Video) -> Kernel:
    """In float32. The taps go to whichever video has fewer channels, since they fill the product's rows."""
    is_narrowing = problem.strides == (1, 1, 1) and 4 * problem.out_channels <= problem.in_channels
    if not (problem.upsample or is_narrowing):
        origin = [-before for before, _ in problem.padding]
        return products.correlate(problem.target, picture, cotangent, problem.taps, origin, problem.strides)
    taps = (problem.taps[0], 4, 4) if problem.upsample else problem.taps
    scales = [scale for scale, _, _ in _along_axes(problem, taps)]
    origin = [scale * before - tap + 1 for scale, tap, (before, _) in _along_axes(problem, taps)]
    mirror_image = products.correlate(problem.target, cotangent, picture, taps, origin, scales)
    gradient = jnp.flip(mirror_image, (0, 1, 2)).swapaxes(3, 4)
    if problem.upsample:
        gradient = gradient[:, :-1] + gradient[:, 1:]
        gradient = gradient[:, :, :-1] + gradient[:, :, 1:]
    return gradient


def _along_axes(problem: Problem, values: Sequence[int]) -> list[tuple[int, int, tuple[int, int]]]:
    """For time, rows and columns: the factor of upsampling, the value and the padding."""
    return list(zip((1, 2, 2) if problem.upsample else (1, 1, 1), values, problem.padding, strict=True))


def _padded(kernel: Kernel, axis: int, widths: tuple[int, int]) -> Kernel:
    return jnp.pad(kernel.astype(jnp.float32), [widths if d == axis else (0, 0) for d in range(5)])
