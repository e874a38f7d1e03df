"""The loader within one process. test_processes.py runs it across two."""

import itertools
import json
from typing import NamedTuple

import numpy as np
import pytest

from jaxvae.parallel.collectives import _loader, sequence_parallel_loader


def batch(*ids):
    return {"id": np.array(ids, np.int64) + 2**40, "caption": [f"clip {i}" for i in ids]}


def ids(batches):
    return [(batch["id"] - 2**40).tolist() for batch in batches]


def test_every_micro_batch_is_full_not_only_the_first():
    loaders = [batch(0, 1, 2), batch(6, 7, 8)], [batch(3, 4, 5), batch(9, 10, 11)]
    assert ids(sequence_parallel_loader(*loaders, micro_batch_size=2)) == [[i, i + 1] for i in range(0, 12, 2)]


def test_captions_are_gathered_with_their_arrays():
    batches = sequence_parallel_loader([batch(0)], [batch(1, 2, 3)], micro_batch_size=2)
    assert [batch["caption"] for batch in batches] == [["clip 0", "clip 1"], ["clip 2", "clip 3"]]


def test_a_remainder_is_dropped_only_on_request():
    loaders = [batch(0, 1, 2), batch(5)], [batch(3, 4)]
    assert ids(sequence_parallel_loader(*loaders, micro_batch_size=2)) == [[0, 1], [2, 3], [4], [5]]
    assert ids(sequence_parallel_loader(*loaders, micro_batch_size=2, drop_remainder=True)) == [[0, 1], [2, 3]]


def test_repeat_restarts_each_loader_when_it_ends():
    batches = sequence_parallel_loader([batch(0), batch(1)], [batch(9)], micro_batch_size=2, repeat=True)
    assert ids(itertools.islice(batches, 5)) == [[0, 9], [1, 9], [0, 9], [1, 9], [0, 9]]


@pytest.mark.parametrize("empty", [[], [{"id": np.zeros(0), "caption": []}]])
def test_an_empty_loader_does_not_spin(empty):
    with pytest.raises(ValueError, match="Loader 1 of process 0 is empty"):
        next(sequence_parallel_loader([batch(0)], empty, micro_batch_size=1, repeat=True))


def test_a_spent_iterator_does_not_spin():
    with pytest.raises(ValueError, match="iterated again"):
        list(sequence_parallel_loader(iter([batch(0)]), micro_batch_size=1, repeat=True))


def test_a_micro_batch_larger_than_the_groups_batch_is_an_error():
    with pytest.raises(ValueError, match=r"micro_batch_size=4 .* batch of 3"):
        next(sequence_parallel_loader([batch(0, 1)], [batch(2)], micro_batch_size=4))


class Example(NamedTuple):
    video: np.ndarray
    text: dict
    bucket: tuple
    mask: None


def example(*ids):
    text = {
        "tuple": tuple(f"é{i}" for i in ids),
        "bytes": [bytes([255, i]) for i in ids],
        "numbers": [i / 2 for i in ids],
        "numpy": np.array(["x" * i for i in ids]),
        "objects": np.array([str(i) for i in ids], object),
    }
    return Example(np.array(ids, np.float16)[:, None] * np.ones(3, np.float16), text, ("480p", 24, np.int8(3)), None)


def test_any_pytree_keeps_its_structure_and_types():
    batches = list(sequence_parallel_loader([example(1)], [example(2, 3, 4)], micro_batch_size=2))
    for actual, expected in zip(batches, [example(1, 2), example(3, 4)], strict=True):
        assert type(actual) is Example and actual.video.dtype == np.float16
        assert {name: type(x) for name, x in actual.text.items()} == {n: type(x) for n, x in expected.text.items()}
        np.testing.assert_equal(actual, expected)


def test_a_batch_survives_the_trip_between_processes():
    columns, _ = _loader.to_columns(example(1, 2))
    message = _loader.to_message([columns])
    np.testing.assert_equal(
        _loader.from_message(message._replace(metadata=json.loads(json.dumps(message.metadata)))), [columns]
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": np.zeros((2, 3)), "fps": 24, "caption": ["a"]}, r"lengths .*caption.*1.*x.*2"),
        ({"x": np.zeros((1, 4)), "fps": 24}, r"batch\['x'\] must have one shape and dtype"),
        ({"x": np.zeros((1, 3), np.float32), "fps": 24}, "one shape and dtype"),
        ({"x": np.zeros((1, 3)), "fps": 30}, r"batch\['fps'\] has no batch dimension"),
        ({"y": np.zeros((1, 3)), "fps": 24}, "one structure"),
        ({"x": np.zeros((1, 3)), "fps": object()}, r"batch\['fps'\] holds Python objects"),
    ],
)
def test_batches_that_cannot_be_joined_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        next(sequence_parallel_loader([{"x": np.zeros((1, 3)), "fps": 24}], [other], micro_batch_size=1))
