"""Places whole arrays on a mesh in the same way for `Auto` and `Explicit` axes, inside `jit` and outside."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxvae.compilation.jax_internals import is_tracing


def concrete_mesh(mesh: Mesh | None) -> Mesh | None:
    """Returns `mesh`, or else that of `jax.set_mesh`, whose devices JAX tells only outside a trace."""
    if mesh is None and not is_tracing():
        mesh = jax.sharding.get_mesh()
    return None if mesh is None or mesh.empty else mesh


@contextlib.contextmanager
def using_mesh(mesh: Mesh | AbstractMesh) -> Iterator[None]:
    """Makes `mesh` the ambient mesh, whichever was before."""
    if isinstance(mesh, Mesh) and not is_tracing():
        with jax.set_mesh(mesh):
            yield
        return
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.empty and ambient.shape_tuple != mesh.shape_tuple:
        raise ValueError(
            f"mesh={dict(mesh.shape)} differs from the mesh that this trace runs under, {dict(ambient.shape)}. "
            "Use one mesh within a jit, or make the call outside it."
        )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh if ambient.empty else ambient):
        yield


def find_mesh(mesh: Mesh | None, arrays: Sequence[jax.Array]) -> Mesh | AbstractMesh:
    """Returns `mesh`, else the ambient mesh, else the largest that one of `arrays` lies on. It may be empty."""
    ambient = jax.sharding.get_abstract_mesh()
    if mesh is not None or not ambient.empty:
        return concrete_mesh(mesh) or ambient
    return max(map(_mesh_of, arrays), key=lambda candidate: candidate.size, default=ambient)


def run_on_mesh(body: Callable[..., jax.Array], arrays: Sequence[Any], mesh: Mesh | None) -> jax.Array:
    """Calls a collective, `body(*arrays)`, under the mesh that `find_mesh` gives, with the arrays on it."""
    arrays = [
        x if isinstance(x, jax.Array) else jnp.asarray(check_dtype(defensive_copy(np.asarray(x)))) for x in arrays
    ]
    ambient, target = jax.sharding.get_abstract_mesh(), concrete_mesh(mesh)
    with using_mesh(find_mesh(mesh, arrays)):
        if target is not None:
            meshes = (target, target.abstract_mesh, ambient if not ambient.empty else target)
            arrays = [x if _mesh_of(x) in meshes else replicate(x, target) for x in arrays]
        return body(*arrays)


_NO_MESH = AbstractMesh((), ())


def _mesh_of(x: jax.Array) -> Mesh | AbstractMesh:
    """Returns the mesh that `x` lies on, which may be empty."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        return value.sharding.mesh
    return jax.typeof(x).sharding.mesh if isinstance(x, jax.core.Tracer) else _NO_MESH


def defensive_copy(x: Any) -> Any:
    """Copies a NumPy array into native byte order, since JAX may read it after the caller has refilled it."""
    if not isinstance(x, np.ndarray):
        return x
    return np.array(x, x.dtype if x.dtype.isnative else x.dtype.newbyteorder("="), order="C")


def check_dtype(x: np.ndarray) -> np.ndarray:
    """Returns `x`, or raises a `ValueError` if a device cannot hold its dtype without loss."""
    if (narrowed := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
        raise ValueError(f"JAX would narrow x from {x.dtype} to {narrowed}. Convert it first, or set jax_enable_x64.")
    return x


def devices_along(names: tuple[str, ...], mesh: Mesh | AbstractMesh) -> int:
    """Returns the number of devices along the axes `names` of `mesh`, or 1 if the mesh is empty."""
    if mesh.empty:
        return 1
    if len(set(names)) != len(names) or not set(names) <= set(mesh.axis_names):
        raise ValueError(f"axis_name={names} must name distinct axes of the mesh, which has {mesh.axis_names}.")
    if set(names) & set(mesh.manual_axes):
        raise ValueError(
            f"axis_name={names} is already taken by an enclosing shard_map, and this function takes whole arrays. "
            "On one device's block, use scatter, gather or all_to_all."
        )
    return math.prod(mesh.shape[name] for name in names)


def replicate(x: Any, mesh: Mesh | None) -> Any:
    """Puts `x` on every device of `mesh` or of the ambient mesh. With neither, it returns `x` as it is."""
    if (mesh := concrete_mesh(mesh)) is not None:
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    if jax.sharding.get_abstract_mesh().empty:
        return x
    return reshard_dimensions(x, dict.fromkeys(range(x.ndim), ()))


def put_local_shards(x: Any, sharding: NamedSharding) -> jax.Array:
    """Places an array that every process has. `device_put` would first compare the whole of it among them."""
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put_local_shards(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x))
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


def reshard_dimensions(x: jax.Array, dimensions: Mapping[int, tuple[str, ...]]) -> jax.Array:
    """Splits some dimensions over the ambient mesh's axes, `()` meaning whole. The others stay as they are."""
    mesh = jax.sharding.get_abstract_mesh()

    def among(names: Any, axes: tuple[str, ...]) -> tuple[str, ...] | None:
        return tuple(name for name in ((names,) if isinstance(names, str) else names or ()) if name in axes) or None

    if mesh.explicit_axes:
        unclaimed = tuple(set(mesh.explicit_axes).difference(*dimensions.values()))
        spec: list[Any] = [
            among(dimensions[index], mesh.explicit_axes) if index in dimensions else among(names, unclaimed)
            for index, names in enumerate(jax.typeof(x).sharding.spec)
        ]
        x = jax.sharding.reshard(x, PartitionSpec(*spec))
    # Beside an Explicit split, JAX closes a constraint's open dimensions, so one that adds nothing is left out.
    claimed = set().union(*dimensions.values())
    if mesh.auto_axes and not (claimed and claimed <= set(mesh.explicit_axes)):
        spec = [
            among(dimensions[index], mesh.auto_axes) if index in dimensions else PartitionSpec.UNCONSTRAINED
            for index in range(x.ndim)
        ]
        x = lax.with_sharding_constraint(x, PartitionSpec(*spec))
    return x
