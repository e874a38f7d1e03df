"""Wraps the parts of JAX's tracing machinery that have no public interface.

If a release of JAX moves one of the private names, calls only get slower or take more memory.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Hashable

import jax


def _private(name: str) -> Callable[[], Hashable] | None:
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(name)
    return None


_trace_context = _private("jax._src.config:trace_context")
_clear_traces = _private("jax._src.interpreters.partial_eval:trace_to_jaxpr.cache_clear")


def tracing_settings() -> Hashable:
    """Returns a key that changes with every setting for which `jit` would trace anew, such as the default precision."""
    return _trace_context() if _trace_context else repr(jax.config.values)


def clear_traces() -> None:
    """Empties JAX's unbounded cache of `jnp` traces, which grows by megabytes for each picture size.

    Unlike `jax.clear_caches`, this leaves the caller's compiled functions as they are.
    """
    if _clear_traces:
        _clear_traces()


def is_tracing() -> bool:
    """Returns whether the caller is inside `jit`, `grad` or the like, where JAX refuses to give the concrete mesh."""
    try:
        jax.sharding.get_mesh()
    except ValueError:
        return True
    return False


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """Returns the mesh axes over which `x` varies, inside a `shard_map` that tracks them."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)
