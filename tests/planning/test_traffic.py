import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxvae.planning import exchanged_bytes
from jaxvae.planning._traffic import count_text

BLOCK = 8 * 16 * 4  # The bytes of one device's float32 block.


def count(body):
    mesh, spec = Mesh(np.reshape(jax.devices("cpu")[:8], (2, 4)), ("a", "b")), P("a", "b")
    program = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    return exchanged_bytes(
        program.lower(jax.ShapeDtypeStruct((16, 64), "float32", sharding=NamedSharding(mesh, spec))).compile()
    )


def shift(x):
    return lax.ppermute(x, "b", [(0, 1), (1, 2), (2, 3)])


def repeat(function, trips):
    return lambda x: lax.scan(lambda carry, _: (function(carry), None), x, length=trips)[0]


@pytest.mark.parametrize(
    ("body", "blocks"),
    [
        (lambda x: x + 1, 0),
        (shift, 1),
        (lambda x: lax.ppermute(x, "a", [(0, 1)]) + lax.ppermute(x, "a", [(1, 0)]), 1),  # No device gets both.
        (lambda x: lax.all_gather(x, "b", tiled=True), 3),
        (lambda x: lax.all_to_all(x, "b", 0, 1, tiled=True), 3 / 4),
        (lambda x: lax.psum(x, ("a", "b")), 2 * 7 / 8),
        (lambda x: lax.psum_scatter(x, "a", tiled=True), 1 / 2),
        (repeat(shift, 7), 7),
        (repeat(lambda x: shift(repeat(shift, 3)(x)), 5), 20),
        (lambda x: lax.cond(x[0, 0] > 0, shift, repeat(shift, 3), x), 3),
    ],
)
def test_bytes_received_by_the_busiest_device(body, blocks):
    assert count(body) == blocks * BLOCK


def test_a_loop_without_a_fixed_length_is_refused():
    with pytest.raises(ValueError, match="no fixed number of trips"):
        count(lambda x: lax.while_loop(lambda x: x[0, 0] > 0, shift, x))


# Cut down from the TPU compiler's output: layouts, asynchronous pairs, groups by mesh axis, and no trip count.
TPU_PROGRAM = """HloModule jit_f, num_partitions=8

%body (p: (s32[], bf16[8,16])) -> (s32[], bf16[8,16]) {
  %p = (s32[]{:T(128)}, bf16[8,16]{1,0:T(8,128)(2,1)S(1)}) parameter(0)
  %x = bf16[8,16]{1,0:T(8,128)(2,1)S(1)} get-tuple-element(%p), index=1
  %start = (bf16[8,16]{1,0}, bf16[8,16]{1,0}, u32[]{:S(2)}) collective-permute-start(%x), source_target_pairs={{0,1}}
  %done = bf16[8,16]{1,0:T(8,128)(2,1)S(1)} collective-permute-done(%start)
  ROOT %sum = bf16[8,16]{1,0} all-reduce(%done), channel_id=1, replica_groups=mesh['a'=2,'b'=4] {'b'}, to_apply=%add
}

%condition (q: (s32[], bf16[8,16])) -> pred[] {
  %limit = s32[]{:T(128)} constant(7)
  %q = (s32[]{:T(128)}, bf16[8,16]{1,0}) parameter(0)
  %i = s32[]{:T(128)} get-tuple-element(%q), index=0
  ROOT %lt = pred[]{:T(512)} compare(%i, %limit), direction=LT
}

ENTRY %main (y: bf16[8,16]) -> bf16[8,16] {
  %y = bf16[8,16]{1,0} parameter(0)
  %first = s32[]{:T(128)} constant(2)
  %copy = s32[]{:T(128)} copy(%first)
  %carry = (s32[]{:T(128)}, bf16[8,16]{1,0}) tuple(%copy, %y)
  ROOT %loop = (s32[]{:T(128)}, bf16[8,16]{1,0}) while(%carry), condition=%condition, body=%body
}
"""


def test_a_tpu_program():
    assert count_text(TPU_PROGRAM) == (7 - 2) * (1 + 2 * 3 / 4) * 8 * 16 * 2


@pytest.mark.parametrize(
    ("now", "then"),
    [
        ("%start = ", "%start := "),
        ("collective-permute-start(%x)", "collective-permute-start(x)"),
        ("source_target_pairs={{0,1}}", "pairs=[0->1]"),
        ("all-reduce(", "ragged-all-to-all("),
        ("replica_groups=mesh", "replica_groups=grid"),
        ("%x = bf16[8,16]", "%x = tensor<8x16xbf16>"),
        (" while(", " repeat("),
    ],
)
def test_a_change_in_the_text_is_an_error_and_never_a_smaller_count(now, then):
    assert now in TPU_PROGRAM
    with pytest.raises(ValueError, match="cannot be counted"):
        count_text(TPU_PROGRAM.replace(now, then))
