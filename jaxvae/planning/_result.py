"""What `plan` finds."""

import dataclasses

from jax.sharding import Mesh

from jaxvae.models import Tiles
from jaxvae.planning._amounts import format_bytes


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
        working_bytes: The compiler's own figure for temporary buffers, and what the call holds between its steps.
        exchanged_bytes: What the busiest device receives from the others, over the whole clip.
        tiles: The tiles that were asked for, or None.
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
    tiles: Tiles | None = None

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
        tiles = f"; {self.tiles}" if self.tiles else ""
        return (
            f"{self.direction} {self.input_shape} -> {self.output_shape}\n"
            f"  mesh: {axes}; chunk: {self.chunk or 'default'}{tiles}\n"
            f"  memory per device: {format_bytes(self.memory_bytes)} ({breakdown})\n"
            f"  exchanged per device: {format_bytes(self.exchanged_bytes)}"
        )


class DoesNotFit(ValueError):
    """No chunk brings a call within the memory budget. `smallest` is the plan that came nearest."""

    def __init__(self, smallest: Plan, budget: int, advice: str) -> None:
        super().__init__(
            f"To {smallest.direction} {smallest.input_shape} takes {format_bytes(smallest.memory_bytes)} on each "
            f"device, over the budget of {format_bytes(budget)}. {advice}"
        )
        self.smallest = smallest
