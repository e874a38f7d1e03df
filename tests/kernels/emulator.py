"""Runs the Hopper kernels' own source on NumPy, since JAX's interpreter cannot.

Warpgroups are threads. Loads land at once, while products and stores read their buffers as late as the kernel's waits
allow, so a buffer that is reused too early gives wrong values. This checks addresses, counts and synchronisation; it
knows nothing of layouts, swizzles or the compiler, and runs the members of a cluster apart.
"""

import concurrent.futures
import inspect
import math
import threading
import types

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels.conv.hopper import direct_kernel, pipeline, registers, transforms, winograd_kernel
from jaxvae.kernels.transformer import gated_hopper

_thread = threading.local()
_planar_snake = jax.jit(plgpu.planar_snake, static_argnums=(1, 2, 3))


class Ref:
    """A box in an array, which may reach outside it."""

    def __init__(self, array, box=None):
        self.array, self.dtype = array, array.dtype
        self.box = box or [range(size) for size in array.shape]
        self.shape = tuple(len(side) for side in self.box if isinstance(side, range))

    @property
    def at(self):
        return _Indexer(self)

    def _overlap(self):
        """The part that lies inside, as indices into the array and into the box."""
        in_array, in_box = [], []
        for side, size in zip(self.box, self.array.shape, strict=True):
            if isinstance(side, range):
                start = max(side.start, 0)
                stop = max(min(side.stop, size), start)
                in_array.append(slice(start, stop))
                in_box.append(slice(start - side.start, stop - side.start))
            else:
                assert 0 <= side < size
                in_array.append(side)
        return tuple(in_array), tuple(in_box)

    def read(self):
        value, (in_array, in_box) = np.zeros(self.shape, self.dtype), self._overlap()
        value[in_box] = self.array[in_array]
        return value

    def write(self, value):
        assert value.shape == self.shape
        in_array, in_box = self._overlap()
        self.array[in_array] = np.asarray(value)[in_box]

    def __getitem__(self, index):
        return self.at[index].read()

    def __setitem__(self, index, value):
        self.at[index].write(value)


class _Indexer:
    def __init__(self, ref):
        self.ref = ref

    def __getitem__(self, index):
        steps, box = list(index) if isinstance(index, tuple) else [] if index is ... else [index], []
        for side in self.ref.box:
            step = steps.pop(0) if steps and isinstance(side, range) else slice(None)
            if isinstance(step, range):
                side = range(side.start + step.start, side.start + step.stop)
            elif not isinstance(step, slice):
                side = side.start + int(step)
            box.append(side)
        return Ref(self.ref.array, box)


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.count, self.changed, self.seen = arrivals, 0, threading.Condition(), {}

    def arrive(self):
        with self.changed:
            self.count += 1
            self.changed.notify_all()

    def wait(self):
        phase = self.seen[_thread.axes["warpgroup"]] = self.seen.get(_thread.axes["warpgroup"], 0) + 1
        with self.changed:
            assert self.changed.wait_for(lambda: self.count >= phase * self.arrivals, timeout=60), "deadlock"
            assert self.count < (phase + 1) * self.arrivals, "a phase passed unseen"


def _drain(queue, keep):
    while len(queue) > keep:
        for action in queue.pop(0):
            action()


def _load(source, target, barrier, **_):
    target.write(source.read())
    barrier.arrive()


def _add_product(sums, window, filters):
    def multiply():
        pixels = window.read().astype("f4").reshape(len(sums), -1)
        np.add(sums, pixels @ filters.read().astype("f4").T, out=sums)

    _thread.products.append([multiply])
    return sums


def _wgmma(sums, left, right):
    _thread.products.append([lambda: sums.write(sums.read() + left.read().astype("f4") @ right.read().astype("f4"))])


def _end_products(sums):
    _drain(_thread.products, 0)
    return sums


def _store(source, target, reduction_op=None, commit_group=True):
    _thread.uncommitted.append(lambda: target.write(source.read() + (target.read() if reduction_op == "add" else 0)))
    if commit_group:
        _commit_stores()


def _commit_stores():
    _thread.stores.append(_thread.uncommitted)
    _thread.uncommitted = []


def _fori_loop(start, stop, body, carry):
    for i in range(start, stop):
        carry = body(i, carry)
    return carry


def _union(box, matrix):
    def allocate():
        first = box()
        return first, Ref(first.array.reshape(matrix().shape))

    return allocate


def _kernel(body, *, out_type, scratch_types, grid, num_threads, cluster=(1,), **_):
    def warpgroup(axes, refs):
        _thread.axes, _thread.products, _thread.stores, _thread.uncommitted = axes, [], [], []
        body(*refs)

    def launch(*inputs):
        outputs = jax.tree.map(lambda t: np.full(t.shape, np.nan, t.dtype), out_type)
        for worker, member in np.ndindex(math.prod(grid), *cluster):
            refs = [Ref(np.asarray(x)) for x in (*inputs, *jax.tree.leaves(outputs))]
            refs += jax.tree.map(lambda allocate: allocate(), scratch_types)
            with concurrent.futures.ThreadPoolExecutor(num_threads) as pool:
                axes = [{"worker": worker, "cluster": member, "warpgroup": i} for i in range(num_threads)]
                list(pool.map(warpgroup, axes, [refs] * num_threads))
        return jax.tree.map(jax.numpy.asarray, outputs)

    return launch


def _barriers(num_arrivals, num_barriers, **_):
    return lambda: _Names(at=[Barrier(num_arrivals) for _ in range(num_barriers)])


def _ignored(*_, **__):
    return None


_Names = types.SimpleNamespace

_MODULES = {
    "lax": _Names(
        axis_index=lambda name: _thread.axes[name],
        div=lambda a, b: int(a) // b,
        rem=lambda a, b: int(a) % b,
        fori_loop=_fori_loop,
        broadcast_in_dim=jax.lax.broadcast_in_dim,
        bitcast_convert_type=lambda x, dtype: np.asarray(x).view(dtype),
        empty=lambda shape, dtype: np.full(shape, np.nan, dtype),
    ),
    "jax": _Names(
        ShapeDtypeStruct=jax.ShapeDtypeStruct,
        Array=jax.Array,
        freeze=lambda ref: ref.array,
        new_ref=lambda x: Ref(np.array(x)),
        tree=jax.tree,
    ),
    "wgmma": _Names(WINDOW=8, add_product=_add_product, begin=np.array, end=_end_products, pin=lambda x: x),
    "pl": _Names(
        ds=lambda start, size: range(int(start), int(start) + size),
        loop=lambda start, stop: lambda body: [body(i) for i in range(start, stop)],
        multiple_of=lambda x, _: x,
        run_scoped=lambda body, *refs: body(*refs),
        when=lambda condition: lambda body: body() if condition else None,
    ),
    "plgpu": _Names(
        ACC=lambda shape, dtype: Ref(np.zeros(shape, dtype)),
        Barrier=_barriers,
        ClusterBarrier=_barriers,
        CompilerParams=_ignored,
        Layout=_Names(WGMMA=_Names(reduce=_ignored)),
        LoweringSemantics=_Names(Lane=None),
        RefUnion=_union,
        SMEM=lambda shape, dtype, **_: lambda: Ref(np.full(shape, np.nan, dtype)),
        SwizzleTransform=_ignored,
        TilingTransform=_ignored,
        barrier_arrive=Barrier.arrive,
        barrier_wait=Barrier.wait,
        commit_smem=_ignored,
        commit_smem_to_gmem_group=_commit_stores,
        copy_gmem_to_smem=_load,
        copy_smem_to_gmem=_store,
        kernel=_kernel,
        layout_cast=lambda x, _: x,
        load=lambda ref, **_: ref.read(),
        planar_snake=lambda *arguments: map(int, _planar_snake(*arguments)),
        set_max_registers=_ignored,
        wait_smem_to_gmem=lambda keep, **_: _drain(_thread.stores, keep),
        wgmma=_wgmma,
        wgmma_wait=lambda keep: _drain(_thread.products, keep),
    ),
}
"""Stand-ins for the modules that the kernels' source uses."""


def install(monkeypatch):
    for module in direct_kernel, pipeline, registers, winograd_kernel, gated_hopper:
        for name in _MODULES.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, _MODULES[name])
    direct, winograd = direct_kernel.DirectKernel, winograd_kernel.WinogradKernel
    for kernel, name in (direct, "_write"), (direct, "_add"), (winograd, "_write"), (gated_hopper, "_launch"):
        monkeypatch.setattr(kernel, name, inspect.unwrap(getattr(kernel, name)))
    monkeypatch.setattr(transforms, "fits", lambda _: False)
