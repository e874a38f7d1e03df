"""Head-parallel (Ulysses) attention: all-to-alls trade a split by tokens for a split by heads, and back."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from jaxvae.parallel.collectives._padded import padded_swap
from jaxvae.parallel.mesh import (
    AxisName,
    axis_names,
    check_size,
    devices_along,
    pad_to,
    reshard_dimensions,
    run_on_mesh,
    strip_to,
)

Attention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_TOKENS, _HEADS = 1, 2


def head_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    axis_name: AxisName,
    *,
    query_length: int | None = None,
    key_length: int | None = None,
    attention: Attention = jax.nn.dot_product_attention,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Computes multi-head attention over tokens that are split across devices. Global.

    Each device attends over every token for its share of the heads. Neither the tokens nor the heads need divide by
    the number of devices.

    Args:
        query: `(batch, queries, heads, channels)`.
        key: `(batch, keys, key_heads, channels)`, where `key_heads` divides `heads`.
        value: Shaped like `key`.
        axis_name: The mesh axis that splits the tokens, or a tuple of them, outermost first.
        query_length: How many queries are true, if `padded_split` added padding. The padding's results are zero.
        key_length: How many keys are true; by default `query_length` where there are as many keys as queries, as in
            self-attention, and otherwise all.
        attention: What each device runs on its heads, with no padding among the tokens. It must treat all heads alike.
            For a causal mask or cuDNN, pass a `functools.partial` of the default.
        mesh: By default the mesh of `jax.set_mesh`, or else the one that `query` lies on.

    Returns:
        An array shaped like `query`, split by tokens. If their number does not divide, an `Explicit` axis or the end
        of the outermost `jit` replicates it instead; `padded_split` avoids that.
    """
    shapes = _check_shapes(np.shape(query), np.shape(key), np.shape(value))
    queries, keys = shapes[0][_TOKENS], shapes[1][_TOKENS]
    query_length = queries if query_length is None else query_length
    if key_length is None:
        key_length = query_length if keys == queries else keys
    check_size(shapes[0], _TOKENS, query_length, "query_length")
    check_size(shapes[1], _TOKENS, key_length, "key_length")
    body = functools.partial(_attend, names=axis_names(axis_name), lengths=(query_length, key_length), local=attention)
    return run_on_mesh(body, (query, key, value), mesh)


def _check_shapes(*shapes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    query, key, value = shapes
    if {len(shape) for shape in shapes} != {4} or key[:3] != value[:3] or query[_HEADS] % key[_HEADS]:
        raise ValueError(
            "query, key and value must be (batch, tokens, heads, channels), with key and value alike and their heads "
            f"dividing the query's. Got {query}, {key} and {value}."
        )
    return shapes


@functools.partial(jax.jit, static_argnames=("names", "lengths", "local"))
def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    names: tuple[str, ...],
    lengths: tuple[int, int],
    local: Attention,
) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    devices, (_, queries, heads, _) = devices_along(names, mesh), query.shape
    key, value = (_repeat_heads(x, heads, devices) for x in (key, value))
    by_heads = [
        padded_swap(x, names, split_axis=_HEADS, concat_axis=_TOKENS, concat_size=length)
        for x, length in zip((query, key, value), (lengths[0], lengths[1], lengths[1]), strict=True)
    ]
    y = local(*by_heads) if devices == 1 else _on_local_heads(local, by_heads, names)
    y = padded_swap(pad_to(y, _TOKENS, queries), names, split_axis=_TOKENS, concat_axis=_HEADS, concat_size=heads)
    if queries % devices == 0:
        return y
    layout = {_TOKENS: () if set(names) & set(mesh.explicit_axes) else names}
    return reshard_dimensions(strip_to(reshard_dimensions(y, layout), _TOKENS, queries), layout)


def _on_local_heads(local: Attention, arrays: list[jax.Array], names: tuple[str, ...]) -> jax.Array:
    """Runs `local` on each device's heads. A split batch stays split: by XLA on `Auto` axes, here on `Explicit`."""
    batch = axis_names(jax.typeof(arrays[0]).sharding.spec[0] or ())
    if batch:
        arrays = [reshard_dimensions(x, {0: batch}) for x in arrays]
    spec = PartitionSpec(batch or None, None, names)
    return jax.shard_map(local, in_specs=spec, out_specs=spec, axis_names={*batch, *names})(*arrays)


def _repeat_heads(x: jax.Array, heads: int, devices: int) -> jax.Array:
    """Repeats the heads of keys or values just enough to leave each device the ones that its queries use."""
    group = heads // x.shape[_HEADS]
    repeats = next((n for n in range(1, group) if group % n == 0 and x.shape[_HEADS] * n % devices == 0), group)
    if repeats == 1 or devices == 1:
        return x
    x = reshard_dimensions(x, {_HEADS: ()})
    return jnp.stack([x] * repeats, _HEADS + 1).reshape(*x.shape[:_HEADS], -1, x.shape[-1])
