"""`jaxvae.plan`."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvae.models import VAE
from jaxvae.models.options import check_chunk
from jaxvae.parallel.mesh import TIME, Placement, Split
from jaxvae.planning._bytes import format_bytes, parse_bytes
from jaxvae.planning._cuts import Cuts
from jaxvae.planning._meshes import choose_axes, make_mesh
from jaxvae.planning._traffic import exchanged_bytes

# Each one tried is a compilation, and a step of 16 latent frames already keeps a device busy.
_CHUNKS = (1, 2, 4, 8, 16)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What encoding or decoding one size takes. Every number of bytes is for one device.

    Attributes:
        direction: "encode" or "decode".
        input_shape: Of the whole clip.
        output_shape: Of the whole clip.
        mesh: The mesh to pass to the model, or None for one device.
        chunk: The chunk to pass to the model, or None for its default.
        weight_bytes: All of the model's weights, which every device holds.
        input_bytes: The input of one call: the whole clip, or a stream's largest step.
        output_bytes: The output of that call.
        state_bytes: A stream's state. A step holds two, the old and the new.
        working_bytes: The compiler's own figure for that call's temporary buffers.
        exchanged_bytes: What the busiest device receives from the others, over the whole clip.
    """

    direction: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    mesh: Mesh | None
    chunk: int | None
    weight_bytes: int
    input_bytes: int
    output_bytes: int
    state_bytes: int
    working_bytes: int
    exchanged_bytes: int

    @property
    def memory_bytes(self) -> int:
        """The most that a device holds at once."""
        return self.weight_bytes + self.input_bytes + self.output_bytes + 2 * self.state_bytes + self.working_bytes

    def __str__(self) -> str:
        axes = ",".join(f"{name}={count}" for name, count in self.mesh.shape.items()) if self.mesh else "one device"
        parts = {
            "weights": self.weight_bytes,
            "input": self.input_bytes,
            "output": self.output_bytes,
            "states": 2 * self.state_bytes,
            "working": self.working_bytes,
        }
        breakdown = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
        return (
            f"{self.direction} {self.input_shape} -> {self.output_shape}\n"
            f"  mesh: {axes}; chunk: {self.chunk or 'default'}\n"
            f"  memory per device: {format_bytes(self.memory_bytes)} ({breakdown})\n"
            f"  exchanged per device: {format_bytes(self.exchanged_bytes)}"
        )


class DoesNotFit(ValueError):
    """No chunk brings a call within the memory budget. `smallest` is the plan that came nearest."""

    def __init__(self, smallest: Plan, budget: int) -> None:
        super().__init__(
            f"To {smallest.direction} {smallest.input_shape} takes {format_bytes(smallest.memory_bytes)} on each "
            f"device, over the budget of {format_bytes(budget)}. Split it over more devices, use half precision, "
            "stream it if the model allows, or choose a smaller size or chunk."
        )
        self.smallest = smallest


def plan(
    vae: VAE,
    shape: Sequence[int],
    *,
    direction: Literal["encode", "decode"] = "decode",
    mesh: Mesh | Literal["auto"] | None = None,
    devices: Sequence[Any] | None = None,
    split: Split | None = None,
    chunk: int | None = None,
    memory: int | str | None = None,
    stream: bool = False,
    **options: Any,
) -> Plan:
    """Compiles `vae.encode` or `vae.decode` for a size without running it, and says what it will take.

    Nothing of that size is allocated, so it may be one that does not fit.

    Args:
        vae: A model. Only the shapes of its weights are used, so one from `nnx.eval_shape` will do.
        shape: The shape of the pixels, in either direction: (batch, time, height, width, 3), without time for images.
        direction: Which half of the model to plan.
        mesh: As for the model, or "auto" to choose one over `devices`.
        devices: For an automatic mesh; by default all of JAX's. Giving them implies `mesh="auto"`.
        split: As for the model.
        chunk: As for the model.
        memory: A budget for each device, in bytes or like "12GiB". Without a `chunk`, the largest of 1, 2, 4, 8 and 16
            that fits is chosen. If nothing fits, a ValueError says what it would take.
        stream: Plan `encode_step` or `decode_step`, called with one chunk at a time, in place of one call.
        **options: Other keywords of the call, such as `implementation`, `precision` and `timestep`.
    """
    if direction not in ("encode", "decode"):
        raise ValueError(f"direction={direction!r} is unknown; choose 'encode' or 'decode'.")
    check_chunk(chunk)
    if stream:
        vae._check_streams(direction)
    budget = parse_bytes(memory) if isinstance(memory, str) else memory
    latents = vae.latent_shape(shape)
    shapes = (tuple(shape), latents) if direction == "encode" else (latents, vae.pixel_shape(latents))
    place = Placement.find(_choose_mesh(mesh, devices, split, latents), split, vae)
    measure = functools.cache(functools.partial(_measure, vae, direction, shapes, place, split, stream, options))
    if budget is None:
        return measure(chunk)

    chunks = [chunk] if chunk else _chunks_to_try(vae, direction, shapes[0], latents[TIME], place)
    fitting = bisect.bisect(chunks, budget, key=lambda chunk: measure(chunk).memory_bytes)
    if fitting == 0:
        raise DoesNotFit(measure(chunks[0]), budget)
    return measure(chunks[fitting - 1])


def _chunks_to_try(
    vae: VAE, direction: str, shape: tuple[int, ...], latent_frames: int, place: Placement
) -> Sequence[int | None]:
    """Those that the clip is long enough to fill, or just the default for a model whose steps are fixed."""
    steps = [vae._chunk(direction, shape, place, chunk) for chunk in _CHUNKS]
    if vae.streaming_refusal(direction) or len(set(steps)) == 1:
        return [None]
    return _CHUNKS[: max(bisect.bisect(steps, latent_frames - 1), 1)]


def _choose_mesh(mesh: Any, devices: Sequence[Any] | None, split: Split | None, latents: tuple[int, ...]) -> Any:
    if devices is None and mesh != "auto":
        return mesh
    if mesh not in (None, "auto") or split is not None:
        raise ValueError("An automatic mesh takes `devices` alone. Drop mesh and split, or drop devices and 'auto'.")
    if devices is not None and (not isinstance(devices, Sequence) or not devices):
        raise ValueError(f"devices={devices!r} must be a list of devices, such as jax.devices()[:4].")
    devices = devices or jax.devices()
    return make_mesh(choose_axes(latents[0], latents[-3], latents[-2], len(devices)), devices)


def _measure(
    vae: VAE,
    direction: str,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    place: Placement,
    split: Split | None,
    stream: bool,
    options: dict[str, Any],
    chunk: int | None,
) -> Plan:
    """Compiles each distinct call, and keeps the memory of the largest and the exchanges of all."""
    shape, mesh = shapes[0], place.mesh
    assert mesh is None or isinstance(mesh, Mesh), "plan cannot be called under jit"
    options = {**options, "mesh": mesh, "split": split, "chunk": chunk}

    def described(shape: tuple[int, ...], dtype: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, spec))

    def step(last: bool, vae: VAE, x: jax.Array, state: Any) -> tuple[Any, Any]:
        if not stream:
            return getattr(vae, direction)(x, **options), None
        opening = {"max_frames": cuts.total(shape[TIME])} if state is None else {}
        return getattr(vae, f"{direction}_step")(x, state, last=last, **opening, **options)

    weights = jax.tree.map(lambda w: described(w.shape, w.dtype, PartitionSpec()), vae)
    cuts = Cuts.of(vae, direction, shape, place, chunk)
    layout = place.layout if stream else place.layout.without(TIME)
    state, plans, exchanged = None, [], 0
    for frames, last, times in cuts.calls(shape[TIME]) if stream else [(shape[TIME], True, 1)]:
        size = (shape[0], frames, *shape[2:])
        x = described(size, np.float32, layout.spec(size, even_only=True))
        compiled, (y, after) = _compile(functools.partial(step, last), mesh, weights, x, state)
        held = (_bytes(weights), _bytes(x), _bytes(y), max(_bytes(state), _bytes(after)), _working_bytes(compiled))
        plans.append(Plan(direction, *shapes, mesh, chunk, *held, 0))
        state, exchanged = after, exchanged + (times * exchanged_bytes(compiled) if mesh else 0)
    return dataclasses.replace(max(plans, key=lambda plan: plan.memory_bytes), exchanged_bytes=exchanged)


def _compile(function: Callable[..., Any], mesh: Mesh | None, *arguments: Any) -> tuple[jax.stages.Compiled, Any]:
    """The program, and the shapes and shardings of its results."""
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*arguments).compile()
    results = jax.tree.map(
        lambda y, sharding: jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=mesh and sharding),
        compiled.out_info,
        compiled.output_shardings,
    )
    return compiled, results


def _working_bytes(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    if analysis is None:
        raise ValueError("This back end does not report the memory that its programs take, so it cannot be planned.")
    return analysis.temp_size_in_bytes


def _bytes(tree: Any) -> int:
    """One device's share of some described arrays."""
    return sum(
        math.prod(x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )
