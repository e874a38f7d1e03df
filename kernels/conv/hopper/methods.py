"""The Hopper back end's methods, and the choice among them by a model of their cycles."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvae.kernels.conv import upsampling, winograd
from jaxvae.kernels.conv.hopper.along_time import HopperWinograd
from jaxvae.kernels.conv.hopper.direct_kernel import DirectKernel
from jaxvae.kernels.conv.hopper.float32 import kernel_for
from jaxvae.kernels.conv.hopper.narrow import HopperNarrow, Projected
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import ConvShape, choose_tiles, pass_cycles
from jaxvae.kernels.conv.pointwise import Pointwise
from jaxvae.kernels.conv.problem import (
    Method,
    Operands,
    Problem,
    Result,
    Weights,
    activate,
    finish,
    next_history,
    stacked,
    stacked_kernel,
    widen,
)
from jaxvae.kernels.norm import Norm


def plan(problem: Problem) -> Method:
    if HopperNarrow.suits(problem):
        narrow = HopperNarrow.of(problem)
        return Projected(problem, narrow) if Projected.suits(problem) else narrow
    if Stacked.suits(problem):
        return Stacked.of(problem)
    if not problem.is_half:  # Winograd and the epilogue's quick SiLU would each add to the error of TensorFloat-32.
        return HopperDirect.of(dataclasses.replace(problem, fuses_relu=False), wants_norm=False)
    wants_norm = problem.next_norm is not None and not problem.minor and not _follower_norms_for_free(problem)
    candidates: list[HopperDirect | HopperWinograd] = [HopperDirect.of(problem, wants_norm=wants_norm)]
    if (m := winograd.frames_per_tile(problem)) and problem.in_channels % 32 == problem.out_channels % 32 == 0:
        candidates += [HopperWinograd.of(problem, m, combines=combines) for combines in (False, True)]
    return min(candidates, key=lambda method: method.cycles)


def _follower_norms_for_free(problem: Problem) -> bool:
    """Returns whether the next convolution has a prologue anyway, in which it can apply `next_norm`."""
    if problem.next_kernel_shape is None:
        return False
    follower = Problem(
        problem.out_positions, problem.next_kernel_shape, problem.dtype, problem.target, norm=problem.next_norm
    )
    follower = dataclasses.replace(follower, precision=problem.precision)
    return follower.taps == (3, 3, 3) and isinstance(plan(follower), HopperWinograd | Projected)


@dataclasses.dataclass(frozen=True)
class HopperDirect:
    """A method of one launch, which applies bias, residual and, where a tile spans all channels, the next norm."""

    problem: Problem
    kernel: DirectKernel
    cycles: float

    @classmethod
    def of(cls, problem: Problem, *, wants_norm: bool) -> "HopperDirect":
        conv = ConvShape.of(problem)
        if problem.upsample:
            conv = dataclasses.replace(conv, taps=(conv.taps[0], 2, 2), phases=2)
        fusable = wants_norm and conv.out_channels == problem.out_channels
        tiles, cycles = choose_tiles(conv, fusable)
        fused = fusable and tiles.channels == conv.out_channels
        next_norm, keep_raw = (problem.next_norm, problem.keep_raw) if fused else (None, True)
        kernel = kernel_for(conv)(
            conv, tiles, problem.origin, next_norm, keep_raw, problem.fuses_relu and not problem.minor
        )
        # The history is copied out of the input, and a norm that nobody has applied takes a pass.
        has_to_norm = (problem.norm is not None or problem.bounded) and not problem.normed
        passes = 2 * (problem.taps[0] - 1) + (2 * problem.positions[1] if has_to_norm or problem.has_interior else 0)
        return cls(problem, kernel, cycles + pass_cycles(problem, passes, problem.in_channels))

    @property
    def fuses_relu(self) -> bool:
        return self.kernel.fuses_relu

    def absorbing(self, pointwise: Pointwise) -> "HopperDirect | None":
        """Returns a method that also applies these layers, if its epilogue can and that is the quicker way."""
        problem, conv, after = self.problem, self.kernel.conv, pointwise.after
        if problem.minor or conv.float32 or pointwise.silu_before or after == "swiglu":
            return None
        tiles, _ = choose_tiles(conv, isinstance(after, Norm))
        if isinstance(after, Norm) and not tiles.channels == conv.out_channels == problem.out_channels:
            return None
        return dataclasses.replace(self, kernel=DirectKernel(conv, tiles, problem.origin, after=after))

    def pack(self, weights: Weights) -> tuple[Filters, PyTree]:
        kernel = weights.kernel[None]
        if self.problem.upsample:
            kernel = upsampling.fold_kernel(weights.kernel)
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:4], 4, -1), 4, 0)
        channels = self.kernel.conv.out_channels
        kernel = widen(kernel.astype(self.problem.dtype), channels)
        has_norm = self.kernel.next_norm is not None or isinstance(self.kernel.after, Norm)
        next_gain = weights.next_gain if has_norm else None
        return self.kernel.pack(kernel, widen(weights.bias, channels), next_gain, weights.gain), weights.gain

    def run(self, operands: Operands, packed: tuple[Filters, PyTree]) -> Result:
        conv, (filters, gain) = self.kernel.conv, packed
        x = activate(self.problem, operands.x, gain)
        inputs = self.kernel.inputs(operands._replace(x=x))
        # A minor layer leaves its residual to XLA, so that one kernel serves all the layers of its shape.
        residual, late = (None, operands.residual) if self.problem.minor else (operands.residual, None)
        raw, activated = self.kernel(inputs._replace(residual=widen(residual, conv.out_channels)), filters)
        raw = None if raw is None else finish(raw[..., : self.problem.out_channels], None, late, x.dtype)
        return Result(raw, activated, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class Stacked:
    """A method for a first layer of up to 5 channels. They are padded to 16 anyway, and its time taps fill that."""

    problem: Problem
    picture: Method

    @staticmethod
    def suits(problem: Problem) -> bool:
        return problem.taps[0] > 1 and problem.taps[0] * problem.in_channels <= 16

    @classmethod
    def of(cls, problem: Problem) -> "Stacked":
        shape = (1, 3, 3, problem.taps[0] * problem.in_channels, problem.out_channels)
        return cls(problem, plan(dataclasses.replace(problem, kernel_shape=shape, halos=(0, 0), norm=None)))

    def pack(self, weights: Weights) -> tuple[PyTree, PyTree]:
        return self.picture.pack(weights._replace(kernel=stacked_kernel(weights.kernel), gain=None)), weights.gain

    def run(self, operands: Operands, packed: tuple[PyTree, PyTree]) -> Result:
        x = activate(self.problem, operands.x, packed[1])
        result = self.picture.run(Operands(stacked(self.problem, operands, x), residual=operands.residual), packed[0])
        return result._replace(history=next_history(operands.history, x))
