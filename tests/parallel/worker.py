"""One process of a two-process job on loopback: `python -m tests.parallel.worker JOB PORT INDEX FOLDER`.

A job checks its own values, so a wrong one is a non-zero exit with a traceback.
"""

import functools
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax import numpy as jnp
from jaxlib import _jax

import jaxvae
from jaxvae import parallel
from jaxvae.parallel.collectives import _processes
from tests.parallel.helpers import make_mesh, noise

HEARTBEAT_SECONDS = 10


def ragged(me, folder):
    lists = [
        [np.array([2**40 + 1, -1]), noise(0, 3), np.array(["é", "caption"])],
        [noise(2, 1, 3).astype(jnp.bfloat16), np.array(True), np.empty((2**32 + 5, 0)), noise(5000)],
    ]

    def check(actual, expected):
        assert [(x.dtype, x.shape, x.tobytes()) for x in actual] == [(x.dtype, x.shape, x.tobytes()) for x in expected]

    check(parallel.process_ragged_gather(lists[me]), lists[0] + lists[1])
    check(parallel.process_ragged_gather(lists[me], processes=[1, 0]), lists[1] + lists[0])
    check(parallel.process_ragged_gather(lists[me], processes=[me]), lists[me])
    check(parallel.process_ragged_gather([jnp.ones(2)] if me else []), [np.ones(2, np.float32)])
    check(parallel.process_ragged_gather([]), [])
    with pytest.MonkeyPatch.context() as patch, jax.set_mesh(make_mesh(height=4)):
        patch.setattr(_processes, "_LARGEST_PIECE", 4096)
        check(parallel.process_ragged_gather(lists[me]), lists[0] + lists[1])
    with pytest.raises(ValueError, match=r"arrays\[0\] holds Python objects"):
        parallel.process_ragged_gather([object()] if me else lists[0])

    mesh = make_mesh(batch=2, time=2)
    assert parallel.process_group(mesh, "time") == (me,)
    assert parallel.process_group(mesh, "batch") == parallel.process_group(mesh, ("time", "batch")) == (0, 1)


def loader(me, folder):
    def batch(*ids):
        return {"id": np.array(ids) + 2**40, "caption": [f"clip {i}" for i in ids]}

    def check(batches, *expected):
        np.testing.assert_equal(list(batches), [batch(*ids) for ids in expected])

    loaders = [[[batch(0)], [batch(1, 2)]], [[batch(3), batch(5)], [batch(4), batch(6)]]][me]
    check(parallel.sequence_parallel_loader(*loaders, micro_batch_size=2), (0, 1), (2, 3), (4,), (5, 6))
    endless = parallel.sequence_parallel_loader(*loaders, micro_batch_size=5, repeat=True)
    check(itertools.islice(endless, 3), (0, 1, 2, 3, 4), (0, 1, 2, 5, 6), (0, 1, 2, 3, 4))
    with pytest.raises(ValueError, match="Loader 0 of process 1 is empty"):
        next(parallel.sequence_parallel_loader([] if me else [batch(0)], micro_batch_size=1, repeat=True))


def padded(me, folder):
    mesh, x = make_mesh(seq=4), noise(5, 3)
    split = parallel.padded_split(x, "seq", axis=0, mesh=mesh)
    swapped = parallel.padded_swap(split, "seq", split_axis=1, concat_axis=0, concat_size=5)
    assert not swapped.is_fully_addressable
    np.testing.assert_array_equal(parallel.padded_gather(swapped, axis=1, size=3), x)


def own_model(me, folder):
    """One with a random stream, whose key NumPy cannot hold."""

    def model():
        return jaxvae.nn.Chain(jaxvae.nn.Conv(2, 2, (3, 3), rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    x = noise(1, 8, 3, 2)
    own_blocks_are_exact(jaxvae.shard(model(), make_mesh(height=4))(x), np.asarray(jaxvae.shard(model())(x)))


def own_blocks_are_exact(array, expected):
    assert array.shape == expected.shape and not array.is_fully_addressable
    assert sum(shard.data.size for shard in array.addressable_shards) == expected.size // 2
    for shard in array.addressable_shards:
        assert np.abs(shard.data - expected[shard.index]).max() < 1e-4 * np.abs(expected).max()


def decode(me, folder):
    mesh, clip = jax.make_mesh((4,), ("height",)), np.load(folder / "clip.npz")
    vae = jaxvae.load(folder / "vae", mesh=mesh)
    own_blocks_are_exact(vae.decode(clip["z"][:, :1], mesh=mesh), clip["decoded"][:, :1])


def round_trip(me, folder):
    """Each process brings half the rows, and ends with half the rows."""
    mesh, clip = jax.make_mesh((4,), ("height",)), np.load(folder / "clip.npz")
    vae = jaxvae.load(folder / "vae", mesh=mesh)
    sharding = jax.NamedSharding(mesh, jax.P(None, None, "height"))
    posterior = vae.encode(jax.make_array_from_process_local_data(sharding, np.split(clip["x"], 2, 2)[me]))
    own_blocks_are_exact(posterior.mean, clip["z"])
    own_blocks_are_exact(vae.decode(posterior.mean), clip["decoded"])


def stream_in_time(me, folder):
    """After the first frame, each process gets half the frames of a step."""
    mesh, clip = jax.make_mesh((2, 2), ("time", "height")), np.load(folder / "clip.npz")
    vae = jaxvae.load(folder / "vae")
    _, state = vae.decode_step(clip["z"][:, :1], mesh=mesh)
    for start in (1, 3):
        frames, state = vae.decode_step(clip["z"][:, start : start + 2], state, mesh=mesh)
        own_blocks_are_exact(frames, clip["decoded"][:, 4 * start - 3 : 4 * start + 5])


def convolve_for_ever(me, folder):
    conv = jaxvae.shard(jaxvae.nn.Conv(2, 2, (3, 3), rngs=nnx.Rngs(0)), make_mesh(height=4))
    while True:
        conv(noise(1, 8, 4, 2)).block_until_ready()
        (folder / f"running{me}").touch()


def gather_for_ever(me, folder):
    while True:
        parallel.process_ragged_gather([noise(3)])
        (folder / f"running{me}").touch()


def main(jobs, port, index, folder):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    # Left alone, Gloo listens on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS if jobs.endswith("for_ever") else 100,
    )
    for job in jobs.split(","):
        globals()[job](int(index), Path(folder))
        print(f"{job} passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
