"""Reads the latents and the pixels out of whatever a PyTorch autoencoder's halves return."""

from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints import TorchTensor, moment_names
from jaxvae.translation._errors import TranslationError

_WAY_OUT = "Wrap it in a module whose encode gives latents, (mean, logvar), or a dict or an object with those names."


def moments(result: Any) -> TorchTensor:
    """Returns what an encoder gives as one tensor: the means, and then any log-variances."""
    import torch

    if torch.is_tensor(result):
        return result
    for name in ("latent_dist", "parameters", "latents", "latent"):
        if (part := getattr(result, name, None)) is not None and not callable(part):
            return moments(part)
    is_plain_tuple = isinstance(result, list | tuple) and not hasattr(result, "_fields")
    parts = _parts(result)
    if not parts:
        raise TranslationError(f"The encoder gives a {type(result).__name__}. {_WAY_OUT}")
    mean_name, logvar_name = moment_names([name for name, part in parts.items() if torch.is_tensor(part)])
    mean_name = mean_name or next((name for name in parts if name != logvar_name), next(iter(parts)))
    mean = moments(parts.pop(mean_name))
    alike = [n for n, x in parts.items() if torch.is_tensor(x) and x.is_floating_point() and x.shape == mean.shape]
    if logvar_name in parts:
        return torch.cat([mean, parts[logvar_name]], 1)
    if alike and not (is_plain_tuple and len(parts) == 1):
        raise TranslationError(
            f"The encoder's results {mean_name!r} and {alike[0]!r} have the same shape, and nothing says which holds "
            f"the latents and which their log-variances. {_WAY_OUT}"
        )
    return torch.cat([mean, parts[alike[0]]], 1) if alike else mean


def _parts(result: Any) -> dict[str, Any]:
    """Returns the members of a result by name. Of an object, those are its mean and log-variance, if it has both."""
    result = result._asdict() if hasattr(result, "_fields") else result
    if isinstance(result, Mapping | list | tuple):
        return {str(key): part for key, part in (result.items() if isinstance(result, Mapping) else enumerate(result))}
    names = moment_names(dir(result))
    return {name: getattr(result, name) for name in filter(None, names)} if all(names) else {}


def pixels(result: Any) -> TorchTensor:
    """Returns what a decoder gives under the name `sample`, or else the first of its results."""
    import torch

    if torch.is_tensor(result):
        return result
    parts = _parts(result)
    if (part := getattr(result, "sample", parts.get("sample", next(iter(parts.values()), None)))) is None:
        raise TranslationError(
            f"The decoder gives a {type(result).__name__}. Wrap it in a module whose decode gives pixels, alone or "
            "first in a tuple or dict."
        )
    return pixels(part)
