"""Offers the two ways to ask for a comparison: for a report, and as an assertion."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Shaped

from jaxvae.checkpoints import is_torch_module
from jaxvae.models import VAE
from jaxvae.parallel.mesh import Split
from jaxvae.testing._autoencoders import autoencoder_trials, torch_autoencoder
from jaxvae.testing._comparison import Comparison
from jaxvae.testing._precision import TorchModel
from jaxvae.testing._report import Report
from jaxvae.testing._torch_side import exact
from jaxvae.testing._trials import call_trial

Inputs = Shaped[ArrayLike, "batch ... channels"] | tuple[Any, ...] | None


class RunOptions(TypedDict, total=False):
    """These keywords say how the Flax model runs. `chunk` and `timestep` are for a `VAE`."""

    mesh: Mesh | None
    split: Split | None
    implementation: str | None
    precision: Any
    remat: bool
    chunk: int | None
    timestep: Any


def compare(
    vae: nnx.Module,
    torch_vae: Any,
    x: Inputs = None,
    *,
    rename: Callable[[str], str | None] | None = None,
    convert: Callable[[str, np.ndarray], Any] | None = None,
    torch_x: Any = None,
    gradients: bool = False,
    tolerance: float | None = None,
    every_block: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Runs a Flax model and a PyTorch one on `x`. If they differ, finds the first layer that does, and why.

    The Flax model runs as it is, and PyTorch runs as in evaluation, in true float32. Neither is changed. A `VAE` and
    PyTorch's autoencoder both encode `x` and both decode PyTorch's latents, with tiling off.

    A difference passes if it is rounding. To measure that, a copy of the PyTorch module runs in the Flax model's
    precision and in a higher one. Outputs that only one model gives, training mode, and weights or epsilons that
    differ all fail.

    Args:
        vae: Any Flax NNX module.
        torch_vae: The PyTorch module, on any device. For a `VAE` of your own networks, it has the methods `encode` and
            `decode` or the attributes `encoder` and `decoder`, or it is the pair `(encoder, decoder)`.
        x: The Flax model's input, channels-last, or a tuple of its arguments. For a `VAE` it is pixels in [-1, 1],
            by default a small random clip, or latents if there is no encoder. Comparing layers keeps all their outputs
            in host memory, so keep it small.
        rename, convert: As for `load_state_dict`. The weights that two layers share say that they are the same layer.
        torch_x: PyTorch's input or tuple of arguments, if moving the channels of `x` to the second axis is not it.
        gradients: Also compare the gradients of the weights and of `x`.
        tolerance: A fixed limit on the largest difference, as a share of the largest value, in place of the measured
            one. Weights and epsilons then count only through the differences that they cause.
        every_block: Compare the layers even if the outputs agree.
        **options: `mesh`, `split`, `implementation`, `remat` and `precision`, which is "highest" in float32 unless
            given. For an autoencoder also `chunk`, and a `timestep` for both decoders.
    """
    _check_arguments(vae, torch_vae, torch_x, tolerance)
    module = torch_autoencoder(vae, torch_vae) if isinstance(vae, VAE) else torch_vae
    with exact(module):
        torch_model = TorchModel(module)
        comparison = Comparison(vae, torch_model, {"rename": rename, "convert": convert}, tolerance)
        if isinstance(vae, VAE):
            trials = autoencoder_trials(vae, torch_model, x, options)
        else:
            trials = [call_trial(torch_model.module, x, torch_x, options)]
        for trial in trials:
            comparison.run(trial, gradients=gradients, every_block=every_block)
        return comparison.report()


class CompareOptions(RunOptions, total=False):
    """These are the keywords of `compare`."""

    rename: Callable[[str], str | None] | None
    convert: Callable[[str, np.ndarray], Any] | None
    torch_x: Any
    gradients: bool
    tolerance: float | None
    every_block: bool


def assert_parity(vae: nnx.Module, torch_vae: Any, x: Inputs = None, **options: Unpack[CompareOptions]) -> None:
    """Runs `compare`, and raises an `AssertionError` that names the first layer that differs, and why."""
    report = compare(vae, torch_vae, x, **options)
    if not report.ok:
        raise AssertionError(str(report))


def _check_arguments(model: Any, module: Any, torch_x: Any, tolerance: Any) -> None:
    is_pair = isinstance(model, VAE) and isinstance(module, tuple)
    if not isinstance(model, nnx.Module) or not (is_torch_module(module) or is_pair):
        raise ValueError(
            f"The Flax or jaxvae model comes first, as an nnx.Module, and the PyTorch module second, but got a "
            f"{type(model).__name__} and a {type(module).__name__}."
        )
    if isinstance(model, VAE) and torch_x is not None:
        raise ValueError("torch_x does not apply to a VAE, where PyTorch gets x with its channels first. Leave it out.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf):
        raise ValueError(
            f"tolerance={tolerance!r} must be a finite number, at least 0. Leave it out to have it measured."
        )
