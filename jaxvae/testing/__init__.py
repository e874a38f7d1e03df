"""Checks a jaxvae model against a PyTorch one, and finds the first block at which they part."""

from jaxvae.testing._compare import assert_parity, compare
from jaxvae.testing._report import Report

__all__ = ["Report", "assert_parity", "compare"]
