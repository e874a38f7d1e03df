"""Restates a convolution and its arrays in the terms of the Hopper kernels."""

from jaxvae.kernels.conv.hopper.tiles import Job
from jaxvae.kernels.conv.problem import Operands, Problem, join, widen


def job_of(problem: Problem) -> Job:
    n = problem.out_channels
    return Job(
        problem.positions,
        problem.taps,
        in_channels=problem.in_channels + -problem.in_channels % 8,
        out_channels=n + -n % (16 if n <= 256 else 32),  # A tile can span up to 256.
        cores=problem.target.cores,
        halos=problem.halos == (1, 1),
    )


def origin_of(problem: Problem) -> tuple[int, int]:
    return -problem.padding[1][0], -problem.padding[2][0]


def for_kernel(job: Job, operands: Operands) -> Operands:
    """The kernel's inputs. They are copied only in the odd cases that it cannot read as they lie."""
    x, history, above, below, *_ = operands
    if not job.halos and (above is not None or below is not None):
        x, history, above, below = join(2, above, join(1, history, x), below), None, None, None
    return Operands(*(widen(video, job.in_channels) for video in (x, history, above, below)))
