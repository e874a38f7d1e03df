"""Moves the assembling of Triton's kernels from a program's first run to its compilation, which JAX can keep.

jax-triton 0.3 hands PTX to a call that assembles it at the first launch: about a second in every process, whatever is
in the cache. JAX has a second call, which takes the same description and leaves the machine code in the executable. It
assembles again for each program, so it pays only where programs are cached.
"""

from typing import Any

import jax
from jax.extend.mlir import ir

from jaxvae.compilation import versions
from jaxvae.compilation.target import Target


def assemble_when_compiled(lowered: jax.stages.Lowered, target: Target) -> None:
    """Rewrites the Triton calls in `lowered`, only under the JAX and on the GPU where the two were seen to agree."""
    if target.architecture == "Hopper" and versions.are_tested("jax"):
        module: Any = lowered.compiler_ir()
        with module.context:
            module.operation.walk(_redirect)


def _redirect(operation: Any) -> Any:
    attributes = operation.attributes
    if operation.name == "stablehlo.custom_call" and attributes["call_target_name"].value == "triton_kernel_call":
        attributes["call_target_name"] = ir.StringAttr.get("triton_kernel_call_ffi")
        attributes["mhlo.backend_config"] = ir.DictAttr.get({"opaque": attributes["backend_config"]})
        attributes["backend_config"] = ir.StringAttr.get("")
        attributes["api_version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return ir.WalkResult.ADVANCE
