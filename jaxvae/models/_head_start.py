"""Starts a call as the last one like it ran, so that the device works while the host checks the call.

Working out a call's programs and seeing that its model is unchanged take a millisecond or two, which is a tenth of a
picture's decode. They are still done in full, and the result is used only if they lead to the very same programs and
arrays. So a wrong guess costs time, and never gives a wrong result.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.core import Tracer
from jax.extend.backend import register_backend_cache

from jaxvae.models import _flat
from jaxvae.models._jax_caches import settings_in_force
from jaxvae.models._route import Route
from jaxvae.models._weights import Values
from jaxvae.parallel.mesh import is_tracing

_KEPT_ROUTES = 16
_PLAIN_OPTIONS = frozenset({type(None), bool, int, str})


class HeadStart(NamedTuple):
    """For a call on a whole clip or picture. The default is none at all."""

    likeness: Hashable = None
    """What the call shares with those that probably run as it does."""
    route: Route | None = None
    derived: dict[Any, Any] | None = None
    results: list[Any] | None = None
    """Holds what the route gave, until that is taken."""

    @classmethod
    def of(
        cls, model: nnx.Module, direction: str, x: jax.Array | np.ndarray, options: Mapping[str, Any]
    ) -> "HeadStart":
        if isinstance(x, Tracer) or is_tracing() or not _PLAIN_OPTIONS.issuperset(map(type, options.values())):
            return cls()
        likeness = direction, x.shape, x.dtype, getattr(x, "sharding", None), settings_in_force(), *options.items()
        flat = _flat.as_last_seen(model)
        known = _routes(flat.identity, likeness) if flat else []
        if flat is None or not known:
            return cls(likeness)
        route = known[-1]
        try:
            return cls(likeness, route, flat.derived, [route.run(Values(flat.leaves, flat.derived), x, None)])
        except (RuntimeError, ValueError, TypeError):  # If it was no fault of the guess, the call itself will say so.
            return cls(likeness)

    def result(self, route: Any, weights: Values) -> Any:
        """What `route` gives with `weights`, if that is what was started; otherwise None. It can be asked for once."""
        result = self.results.pop() if self.results else None
        is_right = self.route is not None and weights.derived is self.derived and self.route.runs_like(route)
        return result if is_right else None

    def remember(self, route: Any, model: _flat.Flat, weights: Values) -> None:
        """Not on a mesh, where one process's wrong guess would wait for the others for ever."""
        if self.likeness and model.identity and weights.derived is model.derived and isinstance(route, Route):
            _routes(model.identity, self.likeness)[:] = [route] if route.is_on_one_device else []


@functools.lru_cache(_KEPT_ROUTES)
def _routes(identity: object, likeness: Hashable) -> list[Route]:
    """A place for the latest."""
    return []


register_backend_cache(_routes, "jaxvae's routes")
