"""Defines the interface of the convolution's back ends, and runs their methods so that they can be differentiated."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxvae.compilation.autodiff import Backward, differentiated_as, opaque, with_gradient_of
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights


class BackEnd(abc.ABC):
    """A set of methods that convolve on one kind of device. The defaults suit a back end written in plain JAX."""

    name: str
    """The value of `implementation` that selects it."""
    modules: tuple[str, ...] = ()
    """The modules that lowering its kernels needs, if it has any."""
    serves_all_sizes: bool = False
    """Whether sizes are run-time arguments, so that a small trial can check the very kernels that a call needs."""

    def require(self, target: Target, dtype: DTypeLike) -> None:  # noqa: B027
        """Raises `Declined` where the back end does not apply, or `Unusable` if only a package stands in its way."""

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        """Returns whether it may be chosen, where it applies, without having been named."""
        return True

    @abc.abstractmethod
    def plan(self, problem: Problem) -> Method | None:
        """Returns its fastest method, or None for a geometry that it leaves to XLA."""

    def gradient_reference(self, problem: Problem) -> Method | None:
        """Returns the method that JAX differentiates in place of its kernels, or None if JAX can differentiate them."""
        return None

    def xla_options(self, target: Target) -> Mapping[str, bool | int]:
        """Returns XLA's options for the programs that jaxvae compiles itself."""
        return {}

    def chunk(self, pixels: int, dtype: DTypeLike) -> int:
        """Returns how many latent frames a step should take, if each stands for so many pixels on a device."""
        return 1

    def trials(self, target: Target) -> Sequence[Problem]:
        """Returns small problems that between them reach all of its kernels, for the check before first use."""
        return ()

    def is_tested(self, target: Target) -> bool:
        """Returns whether the project's tests have passed on this kind of device with the installed versions."""
        return False


@dataclasses.dataclass(frozen=True)
class Choice:
    """A back end's method for one problem, which can be differentiated and mapped."""

    back_end: BackEnd
    method: Method
    backward: Backward | None = None
    """Kernels for the backward pass. Without them, JAX differentiates the gradient reference or the method itself."""
    reference: Method | None = None
    """The gradient reference, if it is not the back end's."""

    # Behind `jit`, the many layers of one shape share a trace, and a kernel is compiled once.
    @functools.partial(jax.jit, static_argnums=0)
    def pack(self, weights: Weights) -> PyTree:
        return self.method.pack(weights if self._reference is None else lax.stop_gradient(weights))

    @functools.partial(jax.jit, static_argnums=0)
    def run(self, operands: Operands, weights: Weights, packed: PyTree) -> Result:
        """Runs the method on `packed = pack(weights)`."""
        problem, reference = self.method.problem, self._reference
        if reference is None:
            return self.method.run(operands, packed)

        def by_kernel(operands: Operands, _: Weights, packed: PyTree) -> Result:
            run = self.method.run if reference is self.method else opaque(self.method.run)
            return run(operands, packed)

        def by_reference(operands: Operands, weights: Weights, _: PyTree) -> Result:
            result = reference.run(operands, reference.pack(weights))
            if problem.next_norm is None or weights.next_gain is None or result.raw is None:
                return result
            return result._replace(activated=problem.next_norm(result.raw, weights.next_gain))

        run = functools.partial(with_gradient_of, by_reference, by_kernel, backward=self.backward)
        may_drop_raw = problem.next_norm is not None and not problem.keep_raw
        if may_drop_raw and self.backward is not None and jax.eval_shape(run, operands, weights, packed).raw is None:
            return differentiated_as(self._keeping_raw, run, operands, weights, packed)
        return run(operands, weights, packed)

    @property
    def _reference(self) -> Method | None:
        reference = self.reference or self.back_end.gradient_reference(self.method.problem)
        return reference or (None if self.backward is None else self.method)

    def _keeping_raw(self, operands: Operands, weights: Weights, _: PyTree) -> Result:
        """Gives the same results by a method that also writes `raw`, which the gradient of the next norm needs."""
        method = self.back_end.plan(dataclasses.replace(self.method.problem, keep_raw=True))
        assert method is not None
        return dataclasses.replace(self, method=method).solve(operands, weights)._replace(raw=None)

    def solve(self, operands: Operands, weights: Weights) -> Result:
        return self.run(operands, weights, self.pack(weights))
