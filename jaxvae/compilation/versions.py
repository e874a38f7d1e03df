"""Names the package versions under which the GPU tests have passed, and the command that installs them."""

import functools
import importlib.metadata
import sys

TESTED = {"jax": "0.11.2", "triton": "3.6.0", "jax-triton": "0.3.1"}
"""The `cuda` extra installs these. Under any others, a back end is checked against XLA before its first use."""


@functools.cache
def installed(package: str) -> str | None:
    """Returns the installed version of a package, or None if it is missing."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def are_tested(*packages: str) -> bool:
    """Returns whether all of these packages are installed at their tested versions."""
    return all(installed(package) == TESTED[package] for package in packages)


def remedy(platform: str, *packages: str) -> str:
    """Returns a sentence that says how to get the tested versions of JAX and of `packages` on a "gpu" or a "tpu"."""
    extra = "tpu" if platform == "tpu" else "cuda12" if installed("jax-cuda12-plugin") else "cuda13"
    pins = [f'"jax[{extra}]=={TESTED["jax"]}"', *(f"{package}=={TESTED[package]}" for package in packages)]
    where = "" if sys.version_info >= (3, 12) else " under Python 3.12 or later"
    return f"For the tested versions, run `pip install {' '.join(pins)}`{where}."
