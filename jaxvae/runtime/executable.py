"""The compiled form of one kind of call. Calls, streams, `compile`, `plan` and the commands all get theirs here."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.extend.backend import register_backend_cache
from jaxtyping import PyTree

from jaxvae.compilation.garbage import collector_paused
from jaxvae.compilation.program import Signature
from jaxvae.kernels.conv import back_end_for
from jaxvae.nn import State
from jaxvae.nn.streaming import Frames
from jaxvae.parallel.mesh import TIME
from jaxvae.runtime.call import Call
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.host_executor import InputType, ProgramUse, StepLoop, TileLoop
from jaxvae.runtime.schedule import Chunk
from jaxvae.runtime.site import Site
from jaxvae.runtime.step import Output, Shared
from jaxvae.runtime.tiling import Steps
from jaxvae.runtime.traced_executor import run_traced
from jaxvae.runtime.weights import FlatModel, Structure

_KEPT_EXECUTABLES = 64


class ArgumentTypes(NamedTuple):
    """Describes the arrays of a call that the host drives, and where they lie."""

    site: Site
    model: Structure
    timestep: Signature
    x: InputType
    state: Signature


class Executable:
    """Runs one chunk of input through a model.

    With `types`, the host drives its steps, whose programs have started to compile by the time that it is made.
    Without, it is being traced by a caller's `jit`, `grad` or `vmap`, and becomes one program with loops.
    """

    def __init__(self, call: Call, chunk: Chunk, types: ArgumentTypes | None) -> None:
        back_end_for(call.place.target, call.spec.dtype, call.implementation)  # A named one that cannot run raises.
        self._call, self._chunk, scheduler = call, chunk, scheduler_for(call)
        self._epilogue, self._work = scheduler.epilogue, scheduler.work(chunk, on_host=types is not None)
        if types is None:
            return
        self._site = types.site.replicated
        shared = self._site.signature((types.model.signature.tree, types.timestep.tree))
        arguments = self._epilogue, shared, types.x, types.state.tree
        self._loop: StepLoop | TileLoop
        if isinstance(self._work, Steps):
            self._loop = StepLoop(types.site, self._work, *arguments)
        else:
            self._loop = TileLoop(types.site, self._work, *arguments)
        self.result, self.state, self.weight_bytes = self._loop.result, self._loop.state, shared.bytes
        self._check(self.result)
        self._programs = [use.program for use in self.uses(with_state=False)]
        for program in self._programs:  # The earlier ones compile while the steady step's many kernels are lowered.
            program.start()

    def run(self, model: FlatModel, timestep: Frames | None, x: Frames, state: State) -> tuple[Output, State]:
        """Drives the steps from the host, and returns the result with the layers' next state."""
        if not self._site.holds(model.samples):
            model = model._replace(leaves=self._site.put(model.leaves))
        if timestep is not None:
            model = model._replace(leaves=[*model.leaves, self._site.put(timestep)], cache={})
        try:
            self.wait()  # XLA times its candidates as it compiles, so nothing may run meanwhile.
            return self._loop.run(model, x, state)
        except jax.errors.JaxRuntimeError as error:
            model.cache.clear()  # It takes memory, and may be what failed.
            if "RESOURCE_EXHAUSTED" in str(error):
                error.add_note(self._call.memory_advice())
            raise

    def trace(self, shared: Shared, x: Frames, state: State) -> tuple[Output, State]:
        """Adds the whole call to the caller's trace, and returns the result with the layers' next state."""
        result, state = run_traced(self._call.place, self._work, self._epilogue, shared, x, state)
        self._check(result)
        return result, state

    def wait(self) -> None:
        """Returns when all the programs have been compiled."""
        for program in self._programs:
            program.wait()

    def uses(self, *, with_state: bool) -> Iterator[ProgramUse]:
        return self._loop.uses(with_state=with_state)

    def _check(self, result: PyTree) -> None:
        """Refuses a network that does not do what its `Spec` says, which would otherwise lose or misplace frames."""
        call, chunk, shape = self._call, self._chunk, jax.tree.leaves(result)[0].shape
        if call.direction == "encode" and not call.spec.is_valid(
            call.shape(chunk.spent), whole=chunk.starts and chunk.ends
        ):
            return  # A pipeline may encode any size, as diffusers does, and the `Spec` does not say what that gives.
        expected = list(call.spec.result_shape(call.direction, call.shape(chunk.spent)))
        if not (chunk.starts and chunk.ends) and scheduler_for(call).looks_ahead:
            expected[TIME] = shape[TIME]
        elif not chunk.starts:
            ratio = call.spec.time_ratio
            expected[TIME] = chunk.frames // ratio if call.direction == "encode" else chunk.frames * ratio
        if shape[:-1] != tuple(expected[:-1]):
            way_out = "A network whose ratios vary with the size runs through jaxvae.shard."
            if not call.spec.is_inferred:
                way_out = "A layer that replaces one of its own must keep the sizes, and look no further ahead in time."
            raise ValueError(
                f"The {call.direction}r makes {shape} of {call.shape(chunk.spent)}, where this {call.spec.family} "
                f"should make {tuple(expected)}. {way_out}"
            )


executable_for = functools.lru_cache(_KEPT_EXECUTABLES)(collector_paused()(Executable))
register_backend_cache(executable_for, "jaxvae's executables")  # So that `jax.clear_caches` drops them too.
