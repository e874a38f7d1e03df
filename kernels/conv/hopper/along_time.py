"""The Hopper back end's method for Winograd along time."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.compilation.in_place import can_update_in_place
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.hopper import transforms, winograd_kernel
from jaxvae.kernels.conv.hopper.direct_kernel import DirectKernel
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import ConvShape, choose_tiles, pass_cycles
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, join, next_history


@dataclasses.dataclass(frozen=True)
class HopperWinograd:
    """A prologue that norms and transforms, and one launch for all the products, which it or an epilogue combines."""

    problem: Problem
    m: int
    kernel: DirectKernel | winograd_kernel.WinogradKernel
    cycles: float

    @classmethod
    def of(cls, problem: Problem, m: int, *, combines: bool) -> "HopperWinograd":
        batch, frames, height, width = problem.positions
        products = math.ceil(frames / m) * (m + 2)
        conv = dataclasses.replace(
            ConvShape.of(problem),
            positions=(batch, products, height, width),
            taps=(1, 3, 3),
            banks=m + 2,
            combines=combines,
        )
        tiles, cycles = choose_tiles(conv, False)
        reads = 2 if winograd.is_measured(problem) else 1
        cycles += pass_cycles(problem, reads * frames + 4 + products, problem.in_channels)
        if combines:
            return cls(problem, m, winograd_kernel.WinogradKernel(conv, tiles, problem.origin, frames), cycles)
        cycles += pass_cycles(problem, products + 1.5 * frames, problem.out_channels)
        return cls(problem, m, DirectKernel(conv, tiles, problem.origin), cycles)

    def pack(self, weights: Weights) -> tuple[Filters, winograd.Packed]:
        filters, packed = winograd.pack(self.problem, (self.m, 0, 0), weights)
        kernel, banks = self.kernel, filters[:, None]
        return kernel.pack(banks) if isinstance(kernel, DirectKernel) else kernel.pack(banks, packed), packed

    def run(self, operands: Operands, packed: tuple[Filters, winograd.Packed]) -> Result:
        weights = winograd.for_operands((self.m, 0, 0), packed[1], operands)
        inputs, history = self._transform(operands, weights)
        return Result(self.multiply(inputs, packed[0], weights, operands.residual), None, history)

    def _transform(self, operands: Operands, weights: winograd.Packed) -> tuple[Operands, Video | None]:
        problem, m, x, history = self.problem, self.m, operands.x, operands.history

        def in_xla(video: jax.Array | None) -> Any:
            if video is None:
                return None
            mixed = jnp.stack(winograd.transform_inputs(video, m, weights.input_scale, jnp.float16), 2)
            return mixed.reshape(len(video), -1, *video.shape[2:])

        if history is not None and history.shape[1] <= 2 and transforms.fits(x.shape) and can_update_in_place(x):
            norm = None if problem.normed else problem.norm
            source = None if problem.has_interior else operands.hints.source
            video = source if norm is None and transforms.can_read(source) else x
            gain = None if norm is None else weights.gain
            mixed, history = transforms.transform_inputs((m, norm), video, history, gain, weights.input_scale)
        else:
            x = activate(problem, x, weights.gain)
            mixed, history = in_xla(join(1, history, x)), next_history(history, x)
        return Operands(mixed, None, in_xla(operands.above), in_xla(operands.below)), history

    def multiply(self, inputs: Operands, filters: Filters, weights: winograd.Packed, residual: Video | None) -> Video:
        """Returns the convolution's result from its transformed inputs."""
        m, frames, dtype = self.m, self.problem.positions[1], jnp.dtype(self.problem.dtype)
        inputs = self.kernel.inputs(inputs)
        if not isinstance(self.kernel, DirectKernel):
            if weights.gain is None:
                filters = self.kernel.rescaled(filters, weights.output_scale)
            return self.kernel(inputs._replace(residual=residual), filters, dtype)
        products, _ = self.kernel(inputs, filters)
        assert products is not None
        if transforms.fits(products.shape):
            vectors = weights.output_scale, weights.bias
            return transforms.transform_outputs((m, frames, dtype), products, *vectors, residual)
        parts = [products[:, i :: m + 2] for i in range(m + 2)]
        return winograd.transform_outputs(parts, frames, weights, residual, dtype)
