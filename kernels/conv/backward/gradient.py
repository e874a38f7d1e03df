"""The backward pass of one call of the convolution, with its norms, its history and its halos.

The convolution's `picture` is `[above, [history, norm(x)], below]` without the zeros round it, and `late` is the
cotangent of the next history. Nearest upsampling before a 3x3 kernel is the transpose of a stride of 2 with a 4x4
kernel, whose taps are the sums of neighbouring ones: `k0 | k0 + k1 | k1 + k2 | k2`.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.backward import products, transforms
from jaxvae.kernels.conv.backward.products import Kernel
from jaxvae.kernels.conv.backward.transforms import InputGradients, NormConfig
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, count_frames, join


@dataclasses.dataclass(frozen=True)
class Gradient:
    problem: Problem
    back_end: BackEnd
    is_large: bool
    """Whether the layer gains more by faster kernels of its own than compiling them costs."""

    def __call__(
        self, args: PyTree, raw: Video | None, cotangents: Result, wanted: PyTree
    ) -> tuple[Operands, Weights, None]:
        problem, (operands, weights, _), (_, wanted_weights, _) = self.problem, args, wanted
        cotangent, next_gain = cotangents.raw, None
        if cotangents.activated is not None:
            assert problem.next_norm is not None and raw is not None
            cotangent, next_gain, *_ = transforms.differentiate_norm(
                problem.target, problem.next_norm, raw, weights.next_gain, cotangents.activated, direct=cotangent
            )
        if cotangent is None:
            cotangent = jnp.zeros((*problem.out_positions, problem.out_channels), problem.dtype)

        by = self._by_winograd if self._frames_per_tile(operands) else self._directly
        gradients, kernel = by(operands, weights, cotangent, cotangents.history, wanted_weights.kernel)
        above, below = (
            None if halo is None else _picture_gradient(problem, cotangent, weights.kernel, (0, row, 0), halo)
            for halo, row in ((operands.above, 0), (operands.below, problem.halos[0] + operands.x.shape[2]))
        )
        bias = lax.collapse(cotangent, 0, 4).sum(0, jnp.float32)
        of_operands = Operands(gradients.x, gradients.history, above, below, residual=cotangent)
        return of_operands, Weights._make((kernel, bias, gradients.gain, next_gain)), None

    def _keeps_size(self, operands: Operands) -> bool:
        """Returns whether this is a 3x3 convolution with a whole history and a border of one pixel."""
        problem, past = self.problem, count_frames(operands.history)
        borders = problem.padding[1][0] + problem.halos[0], problem.padding[2][0]
        is_same = past == problem.taps[0] - 1 and borders == (1, 1) and operands.x.shape[:4] == problem.positions
        return problem.is_dense_3x3 and not problem.upsample and is_same

    def _frames_per_tile(self, operands: Operands) -> int | None:
        """Returns Winograd's m for a large layer whose channels and frames fill whole tiles, and otherwise None."""
        problem, m = self.problem, winograd.frames_per_tile(self.problem)
        fills_tiles = m and problem.in_channels % 32 == problem.out_channels % 32 == problem.positions[1] % m == 0
        return m if fills_tiles and self.is_large and self._keeps_size(operands) else None

    def _by_winograd(
        self, operands: Operands, weights: Weights, cotangent: Video, late: Video | None, of_kernel: bool
    ) -> tuple[InputGradients, Kernel | None]:
        """Transposes Winograd along time, which halves both products::

            forward    y  = A · conv2d(B · x, G · w)
            backward   dx = Bᵀ · conv2dᵀ(Aᵀ · dy, G · w)        dw = Gᵀ · correlate2d(B · x, Aᵀ · dy)

        As in the forward pass the operands are float16, scaled by powers of two. The cotangent's scale is measured.
        """
        problem, m = self.problem, self._frames_per_tile(operands)
        assert m is not None and operands.history is not None
        tile = (m, 0, 0)
        scale = winograd.cotangent_scale(m, _longest(cotangent))
        spread = transforms.transform_cotangent(problem.target, m, cotangent, scale)
        mirrored = weights.kernel[:, ::-1, ::-1].swapaxes(3, 4)
        transposed = dataclasses.replace(problem, kernel_shape=mirrored.shape)
        filters, packed = winograd.pack(transposed, tile, Weights(mirrored))
        _, forward = winograd.pack(problem, tile, weights)
        range_scale = winograd.for_operands(tile, forward, operands).input_scale
        gradients = transforms.differentiate_inputs(
            problem.target,
            NormConfig(m, problem.in_channels, None if problem.normed else problem.norm),
            operands.x,
            weights.gain,
            self._convolve_banks(spread, filters),
            packed.output_scale / scale,
            history=operands.history,
            late=late,
            range_scale=range_scale if of_kernel else None,
        )
        if gradients.rebuilt is None:
            return gradients, None
        pictures = _as_samples(gradients.rebuilt), _as_samples(spread)
        banks = products.cross_correlate(problem.target, *pictures, (1, 3, 3), (0, -1, -1), banks=m + 2)
        mixing = winograd.transforms(m).filters.astype("float32").reshape(-1, 3, 1, 1, 1, 1)
        first, *rest = (row * bank[None] for row, bank in zip(mixing, jnp.unstack(banks), strict=True))
        kernel = sum(rest, first) / range_scale / scale
        for halo, edge, tap in (operands.above, cotangent[:, :, :1], 0), (operands.below, cotangent[:, :, -1:], 2):
            if halo is not None:
                row = products.cross_correlate(problem.target, halo, edge, (3, 1, 3), (0, 0, -1))
                kernel += jnp.pad(row, ((0, 0), (tap, 2 - tap), (0, 0), (0, 0), (0, 0)))
        return gradients, kernel

    def _convolve_banks(self, spread: Video, filters: Kernel) -> Video:
        """Convolves each of a tile's frames with filters of its own."""
        target, banks = self.problem.target, len(filters)
        if self.back_end is not HOPPER:
            size, kernel = (1, *spread.shape[2:4]), filters[:, ::-1, ::-1].swapaxes(3, 4)
            y = products.convolve_transposed(target, _as_samples(spread), kernel, size, (0, 1, 1), banks=banks)
            return y.reshape(*spread.shape[:4], -1)
        from jaxvae.kernels.conv.hopper import direct_kernel, tiles  # Pallas takes a while to import.

        batch, frames, height, width, channels = spread.shape
        conv = tiles.ConvShape(
            (batch, frames, height, width), (1, 3, 3), channels, filters.shape[4], target.cores, banks=banks
        )
        convolve = direct_kernel.DirectKernel(conv, tiles.choose_tiles(conv, False)[0], (-1, -1))
        raw, _ = convolve(Operands(spread), convolve.pack(filters[:, None]))
        assert raw is not None
        return raw

    def _directly(
        self, operands: Operands, weights: Weights, cotangent: Video, late: Video | None, of_kernel: bool
    ) -> tuple[InputGradients, Kernel | None]:
        """Computes the gradient of each part of the picture as an array of its own, so that none has to be cut out."""
        problem, x, history, top = self.problem, operands.x, operands.history, self.problem.halos[0]
        if self.back_end is HOPPER and self.is_large and self._keeps_size(operands):
            of_y = _input_gradient_on_hopper(problem, cotangent, weights.kernel)
        else:
            start = count_frames(history), top, 0
            of_y = _picture_gradient(problem, cotangent, weights.kernel, start, x)
        if problem.norm is None or problem.normed:
            gradients = InputGradients(_with_last_frames(of_y, late), None, join(1, history, x))
        else:
            assert weights.gain is not None
            gradients = transforms.differentiate_norm(
                problem.target, problem.norm, x, weights.gain, of_y, history=history, late=late, rebuilds=of_kernel
            )
        if history is not None:
            of_history = _picture_gradient(problem, cotangent, weights.kernel, (0, top, 0), history)
            gradients = gradients._replace(history=_with_last_frames(of_history, late, x.shape[1]))
        if not of_kernel:
            return gradients, None
        picture = join(2, operands.above, gradients.rebuilt, operands.below)
        return gradients, _kernel_gradient(problem, picture, cotangent)


def _with_last_frames(video: Video, late: Video | None, following: int = 0) -> Video:
    """Adds `late`, which covers the last frames of `video` and the `following` ones after it."""
    count = 0 if late is None else min(late.shape[1] - following, video.shape[1])
    if late is None or count <= 0:
        return video
    end = late.shape[1] - following
    first = video.shape[1] - count
    return lax.dynamic_update_slice_in_dim(video, video[:, first:] + late[:, end - count : end], first, 1)


def _longest(video: Video) -> jax.Array:
    """Returns a bound on the L2 norm of each position. It skips infinities, which would cost other samples' digits."""
    peaks = jnp.abs(lax.collapse(video, 0, 4).astype(jnp.float32))
    return math.sqrt(video.shape[4]) * jnp.where(jnp.isfinite(peaks), peaks, 0).max(0).max()


def _as_samples(video: Video) -> Video:
    return lax.collapse(video, 0, 2)[:, None]


def _picture_gradient(problem: Problem, cotangent: Video, kernel: Kernel, start: Sequence[int], part: Video) -> Video:
    """Returns the gradient of the `part` of the picture whose first frame, row and column are `start`."""
    stride = 2 if problem.upsample else 1
    origin = [scale * (first + before) for scale, first, (before, _) in _along_axes(problem, start)]
    if problem.upsample:
        for axis in 1, 2:
            kernel = _padded(kernel, axis, (0, 1)) + _padded(kernel, axis, (1, 0))
    return products.convolve_transposed(
        problem.target, cotangent, kernel, part.shape[1:4], origin, stride=stride, dilations=problem.strides
    )


def _input_gradient_on_hopper(problem: Problem, cotangent: Video, kernel: Kernel) -> Video:
    """Returns the gradient of `x` where the picture keeps its size, by running Hopper's convolution backwards.

    The zeros then come after the cotangent, which therefore poses as the history.
    """
    from jaxvae.kernels.conv.hopper.methods import HopperDirect  # Pallas takes a while to import.

    flipped = jnp.flip(kernel, (0, 1, 2)).swapaxes(3, 4)
    method = HopperDirect.of(Problem(problem.positions, flipped.shape, problem.dtype, problem.target), wants_norm=False)
    zeros = jnp.zeros((len(cotangent), problem.taps[0] - 1, *cotangent.shape[2:]), cotangent.dtype)
    operands = Operands(zeros, cotangent) if zeros.size else Operands(cotangent)
    raw = method.run(operands, method.pack(Weights(flipped))).raw
    assert raw is not None
    return raw


def _kernel_gradient(problem: Problem, picture: Video, cotangent: Video) -> Kernel:
    """Returns the kernel's gradient in float32. The taps go to the narrower video, to fill the product's rows."""
    is_narrowing = problem.strides == (1, 1, 1) and 4 * problem.out_channels <= problem.in_channels
    if not (problem.upsample or is_narrowing):
        origin = [-before for before, _ in problem.padding]
        return products.cross_correlate(problem.target, picture, cotangent, problem.taps, origin, problem.strides)
    taps = (problem.taps[0], 4, 4) if problem.upsample else problem.taps
    scales = [scale for scale, _, _ in _along_axes(problem, taps)]
    origin = [scale * before - tap + 1 for scale, tap, (before, _) in _along_axes(problem, taps)]
    mirror_image = products.cross_correlate(problem.target, cotangent, picture, taps, origin, scales)
    gradient = jnp.flip(mirror_image, (0, 1, 2)).swapaxes(3, 4)
    if problem.upsample:
        gradient = gradient[:, :-1] + gradient[:, 1:]
        gradient = gradient[:, :, :-1] + gradient[:, :, 1:]
    return gradient


def _along_axes(problem: Problem, values: Sequence[int]) -> list[tuple[int, int, tuple[int, int]]]:
    """Returns, for time, rows and columns, the factor of upsampling, the value and the padding."""
    return list(zip((1, 2, 2) if problem.upsample else (1, 1, 1), values, problem.padding, strict=True))


def _padded(kernel: Kernel, axis: int, widths: tuple[int, int]) -> Kernel:
    return jnp.pad(kernel.astype(jnp.float32), [widths if d == axis else (0, 0) for d in range(5)])
