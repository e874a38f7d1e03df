"""Checks a Flax model against a PyTorch one, and finds the first layer at which they part, and why."""

from jaxvae.testing._compare import assert_parity, compare
from jaxvae.testing._report import Report

__all__ = ["Report", "assert_parity", "compare"]
