"""The versions that the GPU extras install are those that the kernels count as tested."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import jaxvae
from jaxvae.compilation.versions import TESTED

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(extra):
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if requirement.name == "jaxvae":
            yield from (pin for inner in requirement.extras for pin in pins(inner))
        yield from ((requirement.name, one.version) for one in requirement.specifier if one.operator == "==")


@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
def test_a_gpu_extra_pins_the_tested_versions(extra):
    assert dict(pins(extra)) == TESTED


def test_the_package_and_the_changelog_name_one_version():
    assert jaxvae.__version__ == PROJECT["version"]
    assert f"## {PROJECT['version']}\n" in (ROOT / "CHANGELOG.md").read_text()
