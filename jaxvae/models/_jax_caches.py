"""The two things that bounding compiled programs takes, and for which JAX has no public interface.

They are imported by name, so a JAX that moves them fails at once; the tests hold each to what it is used for.
"""

from collections.abc import Hashable

from jax._src.config import trace_context
from jax._src.interpreters.partial_eval import trace_to_jaxpr


def settings_in_force() -> Hashable:
    """Every setting for which `jit` would trace a function anew, such as the default precision."""
    return trace_context()


def forget_traces() -> None:
    """JAX keeps the trace of every `jnp` function at every shape for good: megabytes for each picture size.

    Unlike `jax.clear_caches`, this leaves the caller's compiled functions as they are.
    """
    trace_to_jaxpr.cache_clear()
