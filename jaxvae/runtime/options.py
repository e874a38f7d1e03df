"""Checks the options and the arrays that a caller hands to a model."""

import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from jaxvae.compilation.target import default_target
from jaxvae.parallel.mesh import Split

P = ParamSpec("P")
T = TypeVar("T")
Direction = Literal["encode", "decode"]

_DTYPES = ("float32", "bfloat16", "float16")
_PRECISIONS = ("default", "high", "highest")


class ModelOptions(TypedDict, total=False):
    """The options that `plan` hands on to a model as they are."""

    implementation: str | None
    precision: str | jax.lax.Precision | None
    remat: bool
    timestep: ArrayLike | Sequence[float] | None
    max_frames: int | None


class Options(ModelOptions, total=False):
    """The keywords that a model's calls, its streams and their plans share. `VAE` says what they mean."""

    mesh: Mesh | None
    split: Split | None
    chunk: int | None


class UnknownOption(TypeError, ValueError):
    """A TypeError as for any Python function, and a ValueError as for any other mistake of a caller's."""


def spelled_out(function: Callable[P, T]) -> Callable[P, T]:
    """Shows a function's `**options: Unpack[Options]` to `help`, and makes it refuse any other keyword."""
    signature = inspect.signature(function)
    parameters = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    for name, annotation in Options.__annotations__.items():
        default = False if annotation is bool else None
        option = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        parameters.setdefault(name, option)
    keywords = [name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        _check_known(function.__name__, (name for name in kwargs if name not in parameters), keywords)
        return function(*args, **kwargs)

    vars(checked)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return checked


def _check_known(function: str, unknown: Iterable[str], keywords: list[str]) -> None:
    for name in unknown:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, keywords, 1))
        raise UnknownOption(f"{function} has no option {name!r}.{guess} Its options are {', '.join(keywords)}.")


def check_direction(direction: Any) -> None:
    if direction not in ("encode", "decode"):
        raise ValueError(f"direction={direction!r} is unknown; choose 'encode' or 'decode'.")


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in _DTYPES:
        raise ValueError(f"{name}={value!r} is not supported; choose one of {_DTYPES}.")
    return dtype


def automatic_dtype(
    param_dtype: DTypeLike | None, precision: str | None, *, is_convolutional: bool, suits_bfloat16: bool
) -> tuple[str, str | None]:
    """Returns the dtype and the precision that "auto" stands for on the default device.

    Weights in float32 are taken as a sign of training, whose gradients would underflow in float16.
    """
    target, trains = default_target(), param_dtype is not None and float_dtype("param_dtype", param_dtype).itemsize > 2
    if precision not in (None, "default"):
        return "float32", precision
    if target.capability and not trains and (is_convolutional or target.fast_dtype == "float16"):
        return "float16", precision
    if suits_bfloat16 and target.fast_dtype == "bfloat16":
        return "bfloat16", precision
    # A TPU would multiply float32 in bfloat16 unless it is asked for more.
    return "float32", precision or ("high" if target.platform == "tpu" else None)


def precision_name(value: Any) -> str | None:
    name = value.name.lower() if isinstance(value, jax.lax.Precision) else value
    if name is not None and name not in _PRECISIONS:
        raise ValueError(f"precision={value!r} is unknown; choose one of {_PRECISIONS}.")
    return name


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def check_chunk(chunk: Any) -> None:
    if chunk is not None and not is_count(chunk):
        raise ValueError(f"chunk={chunk!r} must be a whole number of latent frames, at least 1; or leave it out.")


def float_array(x: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(
            f"Got a {type(x).__name__}, but models take NumPy or JAX arrays. For a PyTorch tensor, pass "
            "tensor.movedim(1, -1).float().cpu().numpy()."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"Got an array of {x.dtype}, but models take floating-point values. Pixels lie in [-1, 1]: "
            "convert 8-bit frames with x / 127.5 - 1."
        )
    return x.astype(np.float64) if x.dtype.itemsize > 8 else x


def per_sample(timestep: ArrayLike | Sequence[float], batch: int) -> jax.Array | np.ndarray:
    """Returns a caller's timestep as (batch,) in float32."""
    values = timestep if isinstance(timestep, jax.Array) else np.asarray(timestep)
    is_real = isinstance(values, jax.Array) or (values.dtype.kind in "fiu" and np.isfinite(values).all())
    if not is_real or values.shape not in ((), (1,), (batch,)):
        raise ValueError(f"timestep={timestep!r} must be a finite number, or one for each of the {batch} samples.")
    return values.astype(np.float32).reshape(-1) + np.zeros(batch, np.float32)
