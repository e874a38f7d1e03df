"""The back end for any device: XLA's own convolutions, formulated to be fast."""

from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.xla import methods


class _Xla(BackEnd):
    name = "xla"

    def plan(self, problem: Problem) -> Method:
        return methods.plan(problem)


XLA = _Xla()
