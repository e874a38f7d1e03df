"""The pins in pyproject.toml allow no pair of JAX and Flax that cannot be imported."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def allowed(python, **versions):
    requirements = [Requirement(line) for line in PROJECT["dependencies"]]
    active = [r for r in requirements if r.marker is None or r.marker.evaluate({"python_version": python})]
    return all(versions[r.name] in r.specifier for r in active if r.name in versions)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize(
    ("jax", "flax"),  # `from flax import nnx` raises under each of these.
    [("0.11.1", "0.12.8"), ("0.11.2", "0.12.8"), ("0.11.2", "0.12.9"), ("0.12.0", "0.12.9"), ("0.12.2", "0.12.12")],
)
def test_broken_pairs_are_excluded(python, jax, flax):
    assert not allowed(python, jax=jax, flax=flax)


def test_tested_pairs_are_allowed():
    assert allowed("3.11", jax="0.10.2", flax="0.12.8")
    assert allowed("3.12", jax="0.11.2", flax="0.12.12")
    assert allowed("3.13", jax="0.12.1", flax="0.12.12")
