"""The example that ports a causal autoencoder from PyTorch."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("port")


def test_importing_comparing_sharding_and_streaming_take_five_lines(example):
    *steps, ending = ast.parse(inspect.getsource(example.port)).body[0].body
    assert isinstance(ending, ast.Return) and steps[-1].end_lineno - steps[0].lineno < 5


@pytest.mark.slow
def test_it_agrees_with_pytorch_whole_sharded_and_streamed(example):
    errors = example.main()
    assert errors.keys() == {"whole", "sharded", "streamed"} and 0 < max(errors.values()) < 1e-4
