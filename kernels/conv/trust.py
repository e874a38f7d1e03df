"""Checks a back end against XLA, once, on a combination of JAX and card that the project has not run."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxvae.kernels.conv.back_end import BackEnd, Choice
from jaxvae.kernels.conv.notes import Affine, Moments, Notes
from jaxvae.kernels.conv.problem import Operands, Problem, Weights, has_rectified
from jaxvae.kernels.conv.xla import XLA
from jaxvae.kernels.conv.xla.methods import Direct
from jaxvae.kernels.dispatch import Declined, Target

_TOLERANCE = 0.01
"""Of the largest value. Rounding to float16 stays ten times under it, and a misplaced operand is far above."""


def require(back_end: BackEnd, target: Target) -> None:
    """Declines if one of the back end's trials fails."""
    if fault := _fault(back_end, target):
        raise Declined(f"failed its check against XLA: {fault}")


@functools.cache
def _fault(back_end: BackEnd, target: Target) -> str | None:
    trials = [functools.partial(_try, back_end, problem) for problem in back_end.trials(target)]
    return first_fault(repr(back_end.name), target, trials)


def first_fault(kernels: str, target: Target, trials: Sequence[Callable[[jax.Device], None]]) -> str | None:
    """Runs the trials on a device of that kind, and warns of the first that raises."""
    if not trials:
        return None
    device = next((device for device in jax.local_devices() if Target.of(device) == target), None)
    if device is None:  # The program is being lowered for another machine.
        return None
    # The caller may be inside `jit`, `vmap` or a mesh. JAX keeps all of those for each thread, so new ones are free.
    with concurrent.futures.ThreadPoolExecutor(len(trials)) as threads:
        runs = [threads.submit(trial, device) for trial in trials]
    errors = [error for run in runs if (error := run.exception())]
    if not errors:
        return None
    fault = f"{type(errors[0]).__name__}: {errors[0]}"
    warnings.warn(
        f"jaxvae's {kernels} kernels failed their check against XLA with JAX {jax.__version__} on {target}, so "
        f"they will not be used. Results stay right, but come more slowly. The fault was {fault}",
        RuntimeWarning,
        stacklevel=1,
    )
    return fault


def _try(back_end: BackEnd, problem: Problem, device: jax.Device) -> None:
    method = back_end.plan(problem)
    assert method is not None
    arrays = jax.device_put(random_arrays(problem), device)
    actual = jax.jit(Choice(back_end, method).solve)(*arrays)
    expected = jax.jit(Choice(XLA, Direct(problem)).solve)(*arrays)
    what, raw = f"a convolution of {problem.kernel_shape}", np.asarray(expected.raw, np.float32)
    compare(what, actual.raw, np.maximum(raw, 0) if has_rectified(method) else raw)
    if expected.history is not None:
        compare(f"the history of {what}", actual.history, expected.history)
    if actual.notes.moments is not None:
        positions = 1, 2, 3
        moments = raw.sum(positions), np.square(raw).sum(positions), np.abs(raw).max(positions)
        for name, ours, theirs in zip(Moments._fields, actual.notes.moments, moments, strict=True):
            compare(f"one of the {name} of {what}", np.reshape(np.asarray(ours), theirs.shape), theirs)


def compare(what: str, actual: ArrayLike, expected: ArrayLike) -> None:
    ours, theirs = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"{what} is off by {error:.2g} of its largest value")


def random_arrays(problem: Problem) -> tuple[Operands, Weights]:
    rng = np.random.default_rng(0)
    batch, frames, height, width = problem.positions
    inputs, outputs, past = problem.in_channels, problem.out_channels, problem.taps[0] - 1

    def draw(*shape: int, scale: float = 1.0) -> jax.Array:
        return (scale * rng.standard_normal(shape, np.float32)).astype(problem.dtype)  # type: ignore[return-value]

    operands = Operands(
        x=draw(batch, frames, height, width, inputs),
        history=draw(batch, past, height, width, inputs) if past else None,
        residual=draw(*problem.out_positions, outputs),
    )
    if problem.bounded:  # As a group norm and its SiLU leave it.
        scale, shift = rng.standard_normal((2, batch, 1, 1, 1, inputs), np.float32)
        normed = np.asarray(operands.x, np.float32) * scale + shift
        x = normed / (1 + np.exp(-normed))
        bound = np.linalg.norm(x, axis=4, keepdims=True).max((1, 2, 3), keepdims=True)
        notes = Notes(Affine(operands.x, scale, shift), bound)
        operands = operands._replace(x=x.astype(problem.dtype), notes=notes)
    kernel = draw(*problem.kernel_shape, scale=float(np.prod(problem.kernel_shape[:4])) ** -0.5)
    return operands, Weights(kernel, bias=draw(outputs), gain=draw(inputs), next_gain=draw(outputs))
