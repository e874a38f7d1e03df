"""Compares two models: their outputs first, and block by block where those differ."""

from typing import Any

import numpy as np

from jaxvae.checkpoints.live import unwrap
from jaxvae.checkpoints.mapping import export, matched
from jaxvae.families import record_of
from jaxvae.models import VAE
from jaxvae.testing import _jax_side, _torch_side
from jaxvae.testing._report import Report, error_of

# For float32, what "exact" means. The others are coarse: they catch a wrong model, not a slightly less accurate one.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def compare(
    vae: VAE,
    torch_vae: Any,
    x: Any = None,
    *,
    tolerance: float | None = None,
    every_block: bool = False,
    **options: Any,
) -> Report:
    """Encodes `x` with both models, decodes PyTorch's latents with both, and reports the errors.

    PyTorch runs with tiling, dropout and TensorFloat-32 off, and is then put back as it was.

    Args:
        vae: The jaxvae model.
        torch_vae: The diffusers model, on any device.
        x: Channels-last pixels in [-1, 1]; by default a small random clip. Comparing blocks keeps all their outputs
            in host memory, so keep it small.
        tolerance: The largest difference that passes, as a share of the largest value. By default 1e-4 if both models
            are in float32, else 2e-2 for float16 and 1e-1 for bfloat16.
        every_block: Compare the blocks even if the outputs agree.
        **options: For `vae.encode` and `vae.decode`, such as `mesh` or `implementation`. `precision` is "highest"
            in float32 unless given. A `timestep` goes to both decoders.
    """
    if not isinstance(vae, VAE):
        raise ValueError(f"The jaxvae model comes first and the PyTorch one second, but got a {type(vae).__name__}.")
    model, _ = unwrap(torch_vae)
    weights = _differing_weights(vae, model)
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(str(m.dtype).removeprefix("torch."), 0.0) for m in (vae, model))
    if vae.dtype == np.float32:
        options.setdefault("precision", "highest")
    family = record_of(vae)
    timestep = options.pop("timestep", family and family.trial_options(vae.config).get("timestep"))

    outputs: dict[str, float] = {}
    blocks: dict[str, float] = {}
    x = _random_pixels(vae) if x is None else x
    for direction, condition in (("encode", {}), ("decode", {} if timestep is None else {"timestep": timestep})):
        actual = _jax_side.run(vae, direction, x, **condition, **options)  # first, since it checks the input
        x = np.asarray(x, np.float32)
        expected = _torch_side.run(model, direction, x, **condition)
        errors = {name: error_of(actual[name], expected[name]) for name in actual}
        outputs |= errors
        if every_block or max(errors.values()) > tolerance:
            blocks |= block_errors(vae, model, direction, x, **condition, **options)
        x = expected.get("encode.mean")
    return Report(outputs, blocks, weights, tolerance)


def assert_parity(vae: VAE, torch_vae: Any, x: Any = None, **options: Any) -> None:
    """As `compare`, but raises an `AssertionError` that names the first block that differs."""
    report = compare(vae, torch_vae, x, **options)
    if not report.ok:
        raise AssertionError(str(report))


def block_errors(vae: VAE, model: Any, direction: str, x: np.ndarray, **options: Any) -> dict[str, float]:
    """The error after each block that both models have, in the order in which the blocks finish."""
    ours = _jax_side.record_blocks(vae, direction, x, **options)
    theirs = _torch_side.record_blocks(model, direction, x, ours.keys(), options.get("timestep"))
    errors = {}
    for name in filter(theirs.__contains__, ours):
        actual, expected = ours[name], theirs[name]
        if expected.ndim == 3:  # attention, with its positions as one axis
            actual = actual.reshape(len(actual), -1, actual.shape[-1])
        # Other shapes mean another order of work, as where CogVideoX convolves frames before repeating them. The
        # enclosing block covers it.
        if actual.shape == expected.shape:
            errors[name] = error_of(actual, expected)
    return errors


def _differing_weights(vae: VAE, model: Any) -> tuple[str, ...]:
    """PyTorch's weights are first rounded to the dtype in which ours are stored."""
    theirs = matched(vae, model)
    return tuple(name for name, ours in export(vae) if not np.array_equal(ours, np.asarray(theirs[name], ours.dtype)))


def _random_pixels(vae: VAE) -> np.ndarray:
    """Two samples, not square, of three latent frames: a first one, and two that depend on history."""
    latents = (2, *((3,) if vae.is_video else ()), 2, 3, vae.latent_channels)
    return np.random.default_rng(0).uniform(-1, 1, vae.pixel_shape(latents)).astype(np.float32)
