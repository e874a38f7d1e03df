"""The two ways to ask for a comparison: for a report, and as an assertion."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Shaped

from jaxvae.checkpoints.live import is_torch_module, unwrap
from jaxvae.families import record_of
from jaxvae.models import VAE
from jaxvae.parallel.mesh import Split
from jaxvae.testing._comparison import Comparison
from jaxvae.testing._report import Report
from jaxvae.testing._torch_side import exact
from jaxvae.testing._trials import autoencoder_trials, call_trial

Inputs = Shaped[ArrayLike, "batch ... channels"] | tuple[Any, ...] | None


class RunOptions(TypedDict, total=False):
    """How the Flax model runs. `chunk` and `timestep` are for the autoencoders that `jaxvae.load` gives."""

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

    Both run as in evaluation, with true float32, and are left as they were. An autoencoder from `jaxvae.load` and its
    class in diffusers both encode `x` and both decode PyTorch's latents, with tiling off.

    Args:
        vae: Any Flax NNX module.
        torch_vae: The PyTorch module, on any device.
        x: The Flax model's input, channels-last, or a tuple of its arguments. For an autoencoder, pixels in [-1, 1],
            by default a small random clip. Comparing layers keeps all their outputs in host memory, so keep it small.
        rename, convert: As for `load_state_dict`. The weights that two layers share say that they are the same layer.
        torch_x: PyTorch's input or tuple of arguments, if moving the channels of `x` to the second axis is not it.
        gradients: Also compare the gradients of the weights and of `x`.
        tolerance: The largest difference that passes, as a share of the largest value. By default 1e-4 if both models
            are in float32, else 2e-2 for float16 and 1e-1 for bfloat16.
        every_block: Compare the layers even if the outputs agree.
        **options: `mesh`, `split`, `implementation`, `remat` and `precision`, which is "highest" in float32 unless
            given. For an autoencoder also `chunk`, and a `timestep` for both decoders.
    """
    _check_models(vae, torch_vae)
    module = unwrap(torch_vae)[0] if isinstance(vae, VAE) else torch_vae
    with exact(module):
        comparison = Comparison(vae, module, {"rename": rename, "convert": convert}, tolerance)
        if isinstance(vae, VAE):
            trials = autoencoder_trials(vae, module, x, dict(options))
        else:
            trials = [call_trial(module, x, torch_x, dict(options))]
        for trial in trials:
            comparison.run(trial, gradients=gradients, every_block=every_block)
        return comparison.report()


class CompareOptions(RunOptions, total=False):
    """The keywords of `compare`."""

    rename: Callable[[str], str | None] | None
    convert: Callable[[str, np.ndarray], Any] | None
    torch_x: Any
    gradients: bool
    tolerance: float | None
    every_block: bool


def assert_parity(vae: nnx.Module, torch_vae: Any, x: Inputs = None, **options: Unpack[CompareOptions]) -> None:
    """As `compare`, but raises an `AssertionError` that names the first layer that differs, and why."""
    report = compare(vae, torch_vae, x, **options)
    if not report.ok:
        raise AssertionError(str(report))


def _check_models(model: Any, module: Any) -> None:
    if not isinstance(model, nnx.Module) or not is_torch_module(module):
        raise ValueError(
            f"The Flax or jaxvae model comes first, as an nnx.Module, and the PyTorch module second, but got a "
            f"{type(model).__name__} and a {type(module).__name__}."
        )
    if isinstance(model, VAE) and record_of(model) is None:
        raise ValueError(
            "This VAE is made of your own networks, so diffusers has no class to run beside it. Compare the encoder "
            "and the decoder that you made it from, each with its PyTorch module."
        )
