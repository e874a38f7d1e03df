import json
from fractions import Fraction
from typing import NamedTuple

import pytest

import jaxvae
from jaxvae.cli import main
from tests.planning.models import random_model
from tests.video.clips import make_video, moving_pattern


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


@pytest.fixture
def facts(run):
    """Runs a command that must succeed, and gives what it prints for `--json`."""

    def facts(*arguments):
        outcome = run(*arguments, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    return facts


@pytest.fixture
def refusal(run, tmp_path):
    """Runs a command that must fail with one line and change no file, and gives the line."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refusal(*arguments):
        before, outcome = files(), run(*arguments)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1), outcome
        assert files() == before
        return outcome.err

    return refusal


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of some family."""
    root = tmp_path_factory.mktemp("models")

    def saved(name):
        if not (root / name).exists():
            jaxvae.save(random_model(name), root / name)
        return root / name

    return saved


@pytest.fixture
def model(saved):
    return saved("wan2.1")


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """No side or length of it is one that a model takes. Tests share its size, and so the compiled programs."""
    path = tmp_path_factory.mktemp("clips") / "é 50%d: a.mp4"
    return make_video(path, moving_pattern(11, 13, 22), rate=Fraction(30000, 1001))
