"""What a call will cost, from its compiled program, before it runs."""

from jaxvae.planning._plan import plan
from jaxvae.planning._traffic import exchanged_bytes
from jaxvae.planning.result import Plan

__all__ = ["Plan", "exchanged_bytes", "plan"]
