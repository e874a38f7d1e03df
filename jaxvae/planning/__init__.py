"""What a call will cost, from its compiled program, before it runs."""

from jaxvae.planning._plan import Plan, plan
from jaxvae.planning._traffic import exchanged_bytes

__all__ = ["Plan", "exchanged_bytes", "plan"]
