"""PyTorch files are read exactly, without running anything, and damage of any kind gives a clear error."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import pathlib
import pickle
import random
import re
import struct
import tracemalloc
import types
import zipfile

import numpy as np
import pytest
import torch

from jaxvae.checkpoints import CheckpointError, read_weights
from jaxvae.checkpoints._errors import MAX_HEADER_BYTES

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


@pytest.fixture
def read(tmp_path):
    """Reads every tensor of a file with these bytes."""

    def read(data):
        path = tmp_path / "model.pth"
        path.write_bytes(data)
        return {name: np.asarray(tensor) for name, tensor in read_weights(path).tensors.items()}

    return read


def archive(pickled, compression=zipfile.ZIP_STORED, **members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as file:
        for name, data in {"data.pkl": pickled, "data/0": np.arange(6, dtype="<f4").tobytes(), **members}.items():
            file.writestr(f"archive/{name}", data)
    return stream.getvalue()


def crafted(offset, shape, strides, size=6, key="0"):
    """An archive with one tensor, described as given, over a storage of six floats."""
    storage = object()

    class Tensor:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (storage, offset, shape, strides, False, collections.OrderedDict())

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, key, "cpu", size) if value is storage else None

    stream = io.BytesIO()
    Pickler(stream, 2).dump({"w": Tensor()})
    return archive(stream.getvalue())


@FORMATS
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_values_equal_pytorchs(read, zipped, dtype, protocol):
    base = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    tagged = base.clone()
    tagged.note = "an attribute"
    tensors = collections.OrderedDict(
        plain=base,
        channels_last=base.contiguous(memory_format=torch.channels_last),
        window=base[1, :, 1:, ::2].permute(2, 0, 1),
        scalar=base[1, 2, 3, 4],
        parameter=torch.nn.Parameter(base + 1),
        tagged=tagged,
    )
    arrays = read(saved(tensors, zipped, pickle_protocol=protocol))
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert arrays[name].dtype.name == dtype
        np.testing.assert_array_equal(arrays[name].astype(np.float64), tensor.detach().double().numpy(), strict=True)


@FORMATS
def test_a_training_checkpoint_gives_its_weights(read, zipped):
    module = torch.nn.Linear(2, 3)
    checkpoint = {
        "state_dict": module.state_dict(),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 1e-4, "params": [0]}]},
        "callbacks": {argparse.ArgumentParser: {"best": np.float64(0.25), "history": np.arange(3)}},
        "args": argparse.Namespace(size=torch.Size([2]), device=torch.device("cpu"), tags={"a"}, seed=2**70, raw=b"x"),
    }
    arrays = read(saved(checkpoint, zipped))
    assert arrays.keys() == {"state_dict.weight", "state_dict.bias"}
    np.testing.assert_array_equal(arrays["state_dict.weight"], module.weight.detach().numpy())


class Attributes(dict):
    """Training scripts keep their options, and sometimes their weights, in such subclasses."""


class Stage(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass(slots=True)
class Options:
    rate: float
    initial: torch.Tensor


class Factory:
    @classmethod
    def make(cls):
        raise AssertionError("it was called")

    def __reduce__(self):
        return self.make, ()


@FORMATS
@pytest.mark.parametrize("protocol", [2, 5])
def test_data_of_any_class_beside_the_weights_is_skipped(read, zipped, protocol):
    notes = {
        "namespace": types.SimpleNamespace(rate=1e-4, path=pathlib.Path("runs")),
        "date": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        "standard": [decimal.Decimal(1), re.compile("a"), range(3), 1j, 2**4000, collections.deque([1])],
        "own": [Stage.WARM_UP, Options(0.1, torch.ones(2)), Factory(), Attributes(rate=0.1)],
        "function": functools.partial(max, 1),
        "random": np.random.default_rng(0),
        "discriminator": torch.nn.Linear(1, 1),
    }
    weights = collections.defaultdict(list, w=torch.arange(3.0))
    arrays = read(saved(Attributes(state_dict=weights, **notes), zipped, pickle_protocol=protocol))
    assert {name: array.tolist() for name, array in arrays.items()} == {"state_dict.w": [0, 1, 2]}


@FORMATS
def test_a_tensor_that_cannot_be_read_is_listed_and_never_passed_over(tmp_path, zipped):
    (tmp_path / "model.pt").write_bytes(saved({"w": torch.eye(2).to_sparse(), "b": torch.ones(2)}, zipped))
    listed = read_weights(tmp_path / "model.pt").tensors
    assert np.asarray(listed["b"]).tolist() == [1, 1]
    with pytest.raises(CheckpointError, match="_rebuild_sparse_tensor"):
        np.asarray(listed["w"])


def test_tensors_of_other_dtypes_are_listed_but_not_read(tmp_path):
    tensors = {"fp8": torch.zeros(2, 3, dtype=torch.float8_e4m3fn), "ids": torch.arange(3), "none": torch.zeros(0, 2)}
    torch.save(tensors, tmp_path / "model.pt")
    listed = read_weights(tmp_path / "model.pt").tensors
    assert {name: tensor.shape for name, tensor in listed.items()} == {"fp8": (2, 3), "ids": (3,), "none": (0, 2)}
    with pytest.raises(CheckpointError, match="float8_e4m3fn"):
        np.asarray(listed["fp8"])


@pytest.mark.parametrize("how", ["zip", "legacy", 0, 2, 5])
def test_code_is_not_run(read, tmp_path, how):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    if isinstance(how, int):
        with pytest.raises(CheckpointError, match="is a pickle, but not one from torch"):
            read(pickle.dumps(Payload(), how))
    else:
        assert read(saved({"w": torch.ones(1), "payload": Payload()}, how == "zip")).keys() == {"w"}
        with pytest.raises(CheckpointError, match=r"building its '_?io\.open' would run code"):
            read(saved({"payload": Payload()}, how == "zip"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "pickled", [b"(S'x'\nibuiltins\nprint\n.", b"(cbuiltins\nprint\no.", b"cbuiltins\nprint\n)\x81."]
)
def test_the_rarer_ways_of_calling_are_refused_too(read, pickled):
    with pytest.raises(CheckpointError, match=r"would run code|truncated or damaged"):
        read(archive(pickled))


@FORMATS
def test_a_whole_pickled_module_is_refused(read, zipped):
    with pytest.raises(CheckpointError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        read(saved(torch.nn.Linear(1, 1), zipped))


def test_a_crafted_tensor_inside_its_storage_is_read(read):
    np.testing.assert_array_equal(read(crafted(1, (2, 2), (1, 3)))["w"], [[1, 4], [2, 5]])


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ((1, (6,), (1,)), "past the end of its storage"),
        ((0, (2, 3), (4, 1)), "past the end of its storage"),
        ((-1, (2,), (1,)), "not valid"),
        ((5, (2,), (-1,)), "not valid"),
        ((0, (2, 3), (1,)), "not valid"),
        ((0, (2.0,), (1,)), "not valid"),
        ((0, (2**64,), (0,)), "not valid"),
        ((0, (2**20, 2**20), (0, 0)), "1 stored values"),
        ((0, (600,), (1,), 600), "should take 2,400 bytes"),
        ((0, (6,), (1,), 6, "../1"), "is missing"),
    ],
)
def test_offsets_strides_and_sizes_are_checked(read, description, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(crafted(*description))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (archive(b"}.", zipfile.ZIP_DEFLATED), "compressed"),
        (archive(b"}.", byteorder=b"big"), "not little-endian"),
        (archive(b"}.", **{"constants.pkl": b""}), "TorchScript"),
        (pickle.dumps({"w": [1.0]}), "not one from torch.save"),
        (saved({"w": torch.ones(2)._neg_view()}), "sign flipped"),
        (saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), "two tensors are named 'a.b'"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_exactly_is_refused(read, data, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(data)


@pytest.mark.parametrize(
    "pickled",
    [
        b"}r\xff\xff\xff\x7f.",  # a memo index of two billion
        b"\x8e" + struct.pack("<Q", 2**40) + b".",  # a terabyte of bytes
        b"})" + b"q\x00h\x00\x86" * 200 + b"Ns.",  # a key whose hash takes 2**200 steps
        b"}q\x00X\x01\x00\x00\x00ah\x00s.",  # a dictionary inside itself
        b"}" + b"X\x01\x00\x00\x00a}" * 3000 + b"s" * 3000 + b".",  # deeper than Python's stack
    ],
    ids=range(5),
)
def test_a_small_file_cannot_take_much_memory(read, pickled):
    tracemalloc.start()
    try:
        with contextlib.suppress(CheckpointError):
            assert read(archive(pickled)) == {}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**22


def test_an_oversized_pickle_is_refused(read):
    with pytest.raises(CheckpointError, match="over the limit of 16 MiB"):
        read(archive(b"N" * (MAX_HEADER_BYTES + 1)))


def test_too_many_tensors_are_refused(read, monkeypatch):
    monkeypatch.setattr("jaxvae.checkpoints._pth._MAX_TENSORS", 2)
    assert len(read(saved(dict.fromkeys("ab", torch.ones(1))))) == 2
    with pytest.raises(CheckpointError, match="over the limit of 2 tensors"):
        read(saved(dict.fromkeys("abc", torch.ones(1))))


def sample(zipped):
    base = torch.arange(12.0).reshape(3, 4)
    return saved({"state_dict": {"a": base, "b": base.T[1:], "c": torch.ones(5, dtype=torch.bfloat16)}}, zipped)


@FORMATS
def test_every_truncation_is_refused(read, zipped):
    data = sample(zipped)
    for length in range(1, len(data), 3):
        with pytest.raises(CheckpointError, match="truncated"):
            read(data[:length])


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        match rng.randrange(5):
            case 0 | 1:
                data[at] = rng.randrange(256)
            case 2:
                data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
            case 3:
                data[at:at] = data[other : other + rng.randint(1, 8)]
            case 4:
                del data[at : at + rng.randint(1, 4)]
    return bytes(data)


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
@pytest.mark.parametrize("target", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("trials", [800, pytest.param(2000, marks=pytest.mark.slow)])
def test_fuzzed_files_are_read_within_bounds_or_refused(read, target, trials):
    rng, data, refused = random.Random(trials), sample(target != "legacy"), 0
    if target == "pickle":
        with zipfile.ZipFile(io.BytesIO(data)) as file:
            members = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
        data = members.pop("data.pkl")
    for _ in range(trials):
        damaged = archive(mutated(data, rng), **members) if target == "pickle" else mutated(data, rng)
        try:
            assert all(array.nbytes <= 48 for array in read(damaged).values())
        except CheckpointError:
            refused += 1
    assert 0 < refused < trials


def test_an_ordered_dict_from_python_2_is_read(read):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["a.weight", torch.arange(3.0)], [1, None]],)

    assert {name: array.tolist() for name, array in read(saved(Old(), zipped=False)).items()} == {"a.weight": [0, 1, 2]}
