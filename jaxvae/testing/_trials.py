"""What both models are asked to do: one call of any module, or an autoencoder's encode and then its decode."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvae.families import record_of
from jaxvae.models import VAE
from jaxvae.models.options import precision_name
from jaxvae.parallel import shard
from jaxvae.testing._arrays import named_arrays
from jaxvae.testing._torch_side import to_numpy, to_tensor

_CALL_OPTIONS = ("mesh", "split", "implementation", "remat", "precision")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One job for both models. Each gives its outputs by name."""

    ours: Callable[..., dict[str, Any]]
    """Takes the model, `inputs`, and `options` as keywords."""
    theirs: Callable[..., dict[str, Any]]
    """Takes `torch_inputs`."""
    inputs: tuple[Any, ...]
    torch_inputs: tuple[Any, ...]
    options: dict[str, Any]
    input_name: str = "input"
    is_chunked: bool = False
    """Whether each model cuts the input in its own way, so that a layer's calls can only be compared joined."""

    def run_on_one_device(self, model: Any) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name not in ("mesh", "split")}
        return self.ours(model, *self.inputs, **options)


def call_trial(module: Any, x: Any, torch_x: Any, options: dict[str, Any]) -> Trial:
    """`model(*x)` beside `module(*torch_x)`."""
    if unknown := sorted(options.keys() - set(_CALL_OPTIONS)):
        raise ValueError(f"The options {unknown} are unknown; choose among {_CALL_OPTIONS}.")
    given = x if isinstance(x, tuple) else (x,)
    if x is None or any(hasattr(each, "detach") for each in given):
        raise ValueError(
            f"x is {'missing' if x is None else 'a PyTorch tensor'}. Give the Flax input: a channels-last NumPy "
            "or JAX array, or a tuple of its arguments. For a tensor, that is tensor.movedim(1, -1).numpy()."
        )
    inputs = tuple(np.asarray(each) if isinstance(each, jax.Array) else each for each in given)
    if torch_x is None:
        torch_x = tuple(np.moveaxis(each, -1, 1) if _is_channels_first(each, module) else each for each in inputs)
    torch_inputs = tuple(to_tensor(each, module) for each in (torch_x if isinstance(torch_x, tuple) else (torch_x,)))
    return Trial(_call, lambda *tensors: named_arrays(module(*tensors)), inputs, torch_inputs, options)


def _call(model: Any, *inputs: Any, mesh: Any = None, precision: Any = "highest", **options: Any) -> dict[str, Any]:
    name = precision_name(precision)
    with jax.default_matmul_precision(name) if name else contextlib.nullcontext():
        return named_arrays(shard(model, mesh, **options)(*inputs))


def _is_channels_first(x: Any, module: Any) -> bool:
    """Pictures and videos are; a sequence is only if the module convolves sequences."""
    import torch

    convolves = any(isinstance(member, torch.nn.Conv1d | torch.nn.ConvTranspose1d) for member in module.modules())
    return isinstance(x, np.ndarray) and x.dtype.kind not in "iub" and (x.ndim > 3 or (x.ndim == 3 and convolves))


def autoencoder_trials(vae: VAE, module: Any, x: Any, options: dict[str, Any]) -> list[Trial]:
    """Both encode `x`, and both decode PyTorch's latents, so that the encoder's error stays out of the decoder's."""
    options = {**({"precision": "highest"} if vae.dtype == np.float32 else {}), **options}
    family = record_of(vae)
    timestep = options.pop("timestep", family and family.trial_options(vae.config).get("timestep"))
    x = _random_pixels(vae) if x is None else x
    vae.latent_shape(np.shape(x))
    pixels = _in_their_scale(vae, np.asarray(x))

    def trial(name: str, ours: Any, theirs: Any, x: np.ndarray, **condition: Any) -> Trial:
        tensor = to_tensor(np.moveaxis(x, -1, 1), module)
        return Trial(ours, theirs, (x,), (tensor,), options | condition, f"{name}.input", is_chunked=True)

    moments = _torch_encode(module, to_tensor(np.moveaxis(pixels, -1, 1), module))
    encoding = trial("encode", functools.partial(_encode, [*moments]), functools.partial(_torch_encode, module), pixels)
    latents = np.moveaxis(to_numpy(moments["encode.mean"]), 1, -1)
    condition = {} if timestep is None else {"timestep": timestep}
    return [
        encoding,
        trial("decode", _decode, functools.partial(_torch_decode, module, timestep), latents, **condition),
    ]


def _encode(names: list[str], vae: VAE, x: Any, **options: Any) -> dict[str, Any]:
    posterior = vae.encode(_in_their_scale(vae, x, inverse=True), tiles=False, **options)
    return {name: getattr(posterior, name.removeprefix("encode.")) for name in names}


def _decode(vae: VAE, z: Any, **options: Any) -> dict[str, Any]:
    return {"decode": _in_their_scale(vae, vae.decode(z, tiles=False, **options))}


def _in_their_scale(vae: VAE, pixels: Any, *, inverse: bool = False) -> Any:
    """A trial's pixels are those that the class in diffusers takes and gives."""
    family = record_of(vae)
    if family is None or family.their_pixels is None:
        return pixels
    return (family.their_pixels.undo if inverse else family.their_pixels.apply)(pixels)


# PyTorch gets one sample at a time: some of diffusers' classes take no more, and the pieces that a layer sees then
# follow one another in memory.


def _torch_encode(module: Any, x: Any) -> dict[str, Any]:
    import torch

    posteriors = [module.encode(sample, return_dict=False)[0] for sample in x.split(1)]
    if torch.is_tensor(posteriors[0]):  # The model gives no distribution.
        return {"encode.mean": torch.cat(posteriors)}
    return {f"encode.{name}": torch.cat([getattr(each, name) for each in posteriors]) for name in ("mean", "logvar")}


def _torch_decode(module: Any, timestep: Any, z: Any) -> dict[str, Any]:
    import torch

    batches = [z] if timestep is None else [z, to_tensor(np.broadcast_to(np.float32(timestep), len(z)), module)]
    samples = zip(*(batch.split(1) for batch in batches), strict=True)
    return {"decode": torch.cat([module.decode(*arguments).sample for arguments in samples])}


def _random_pixels(vae: VAE) -> np.ndarray:
    """Two samples, not square, of three latent frames or more: a first one, and two that depend on history."""
    latents = (2, *((3,) if vae.is_video else ()), 2, 3, vae.latent_channels)
    shape = vae.padded_shape((*vae.pixel_shape(latents)[:-1], vae.pixel_channels))
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
