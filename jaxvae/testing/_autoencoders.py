"""Makes the two cases on which autoencoders are compared: encoding pixels, and decoding PyTorch's latents."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxvae.checkpoints import TorchModule, is_torch_module, moment_names, unwrap_autoencoder
from jaxvae.families import family_of
from jaxvae.models import VAE
from jaxvae.testing._arrays import named_outputs, to_numpy
from jaxvae.testing._cases import ParityCase, call, checked_input
from jaxvae.testing._torch_reference import TorchModel, to_tensor

_HALVES = {"encoder": "encode", "decoder": "decode"}
"""Maps the name of each of an autoencoder's networks to the name of the method that runs it."""


def torch_autoencoder(vae: VAE, given: Any) -> TorchModule:
    """Returns the PyTorch module that stands for `vae`, from a module or from a pair of networks."""
    import torch

    if family_of(vae) is not None:
        return unwrap_autoencoder(given)[0]
    halves = [half for half in _HALVES if getattr(vae, half) is not None]
    if isinstance(given, tuple):
        networks = dict(zip(_HALVES, given, strict=False)) if len(given) == 2 else {}
        if all(is_torch_module(networks.get(half)) for half in halves):
            return torch.nn.ModuleDict({half: networks[half] for half in halves})
    elif all(_torch_half(given, half) is not None for half in halves):
        return given
    elif len(halves) == 1:
        return torch.nn.ModuleDict({halves[0]: given})
    raise ValueError(
        f"Got a {type(given).__name__} to compare with a VAE of your own networks. Give a PyTorch module that has the "
        "methods encode and decode or the attributes encoder and decoder, or the pair of modules (encoder, decoder)."
    )


def _torch_half(module: TorchModule, half: str) -> Any:
    """Returns the module's method for one direction or, failing that, its network. It is None if there is neither."""
    return getattr(module, _HALVES[half], getattr(module, half, None))


def autoencoder_cases(vae: VAE, torch_model: TorchModel, x: Any, options: Mapping[str, Any]) -> list[ParityCase]:
    """Has both encode `x` and both decode PyTorch's latents, so that the encoder's error stays out of the decoder's.

    A model without an encoder takes `x` as its latents.
    """
    options = {**({"precision": "highest"} if vae.dtype == np.float32 else {}), **options}
    family = family_of(vae)
    timestep = options.pop("timestep", family and family.parity_options(vae.config).get("timestep"))
    x = _random_input(vae) if x is None else np.asarray(checked_input(x))
    (vae.pixel_shape if vae.encoder is None else vae.latent_shape)(x.shape)

    def case(
        half: str, ours: Callable, theirs: Callable, x: np.ndarray, *timesteps: np.ndarray, **condition: Any
    ) -> ParityCase:
        tensors = tuple(to_tensor(each, torch_model.module) for each in (np.moveaxis(x, -1, 1), *timesteps))
        how: dict[str, Any] = {"is_chunked": True} if family else {"layer_by_layer": functools.partial(_whole, half)}
        theirs = functools.partial(_by_sample, theirs) if family else theirs
        return ParityCase(ours, theirs, (x,), tensors, {**options, **condition}, f"{_HALVES[half]}.input", **how)

    cases = []
    if vae.encoder is not None:
        torch_encode = functools.partial(_torch_encode, vae.latent_channels)
        cases.append(case("encoder", _encode, torch_encode, _in_torch_scale(vae, x)))
    if vae.decoder is not None:
        if cases:
            with torch_model.running_in() as module:
                x = np.moveaxis(to_numpy(cases[0].run_torch(module)["encode.mean"]), 1, -1)
        condition = {} if timestep is None else {"timestep": timestep}
        timesteps = [] if timestep is None else [np.broadcast_to(np.float32(timestep), len(x))]
        cases.append(case("decoder", _decode, _torch_decode, x, *timesteps, **condition))
    return cases


def _encode(vae: VAE, x: Any, **options: Any) -> dict[str, Any]:
    posterior = vae.encode(_in_torch_scale(vae, x, inverse=True), tiles=False, **options)
    is_traced = isinstance(posterior.logvar, jax.core.Tracer)
    has_variance = is_traced or not np.all(np.asarray(posterior.logvar, np.float32) == -np.inf)
    return {"encode.mean": posterior.mean, **({"encode.logvar": posterior.logvar} if has_variance else {})}


def _decode(vae: VAE, z: Any, **options: Any) -> dict[str, Any]:
    return {"decode": _in_torch_scale(vae, vae.decode(z, tiles=False, **options))}


def _whole(half: str, vae: VAE, x: np.ndarray, *, chunk: int | None = None, **options: Any) -> dict[str, Any]:
    """Calls one of a user's networks on the whole input, as PyTorch does, so that their layers' calls correspond."""
    return call(getattr(vae, half), x.astype(vae.dtype), **options)


def _in_torch_scale(vae: VAE, pixels: Any, *, inverse: bool = False) -> Any:
    """Converts pixels in [-1, 1] to the scale that the class in diffusers takes and gives, or back."""
    family = family_of(vae)
    if family is None or family.pixel_scale is None:
        return pixels
    return (family.pixel_scale.undo if inverse else family.pixel_scale.apply)(pixels)


def _by_sample(run: Callable[..., dict[str, Any]], module: TorchModule, *batches: Any) -> dict[str, Any]:
    """Gives PyTorch one sample at a time.

    Some of diffusers' classes take no more, and the pieces that a layer sees then follow one another in memory.
    """
    import torch

    results = [run(module, *sample) for sample in zip(*(batch.split(1) for batch in batches), strict=True)]
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def _torch_encode(latent_channels: int, module: TorchModule, x: Any) -> dict[str, Any]:
    """Reads PyTorch's result as `VAE.encode` reads an encoder's: the means, and then any log-variances, clamped."""
    outputs = named_outputs(_torch_half(module, "encoder")(x), "encode")
    if not outputs:
        raise ValueError("The PyTorch encoder gives no tensor, alone, in a tuple or dict, or as mean and logvar.")
    mean_name, logvar_name = moment_names(outputs)
    mean = outputs.pop(mean_name or next(iter(outputs)))
    if outputs:
        logvar = outputs.pop(logvar_name if logvar_name in outputs else next(iter(outputs)))
    else:
        mean, logvar = mean[:, :latent_channels], mean[:, latent_channels:]
    if not logvar.numel():
        return {"encode.mean": mean}
    is_shared = logvar.ndim == mean.ndim and logvar.shape[1] == 1
    logvar = logvar.expand(-1, *mean.shape[1:2], *logvar.shape[2:]) if is_shared else logvar
    return {"encode.mean": mean, "encode.logvar": logvar.clamp(-30, 20), **outputs}


def _torch_decode(module: TorchModule, *arguments: Any) -> dict[str, Any]:
    outputs = named_outputs(_torch_half(module, "decoder")(*arguments), "decode")
    return {name if index else "decode": value for index, (name, value) in enumerate(outputs.items())}


def _random_input(vae: VAE) -> np.ndarray:
    """Returns two samples that are not square. A clip has a first latent frame, and two that depend on history."""
    frames = [1 if vae.is_framewise else 3] if vae.is_video else []
    shape: tuple[int, ...] = (2, *frames, 3, 4, vae.latent_channels)
    if vae.encoder is not None:
        shape = vae.padded_shape((*vae.pixel_shape(shape)[:-1], vae.pixel_channels))
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
