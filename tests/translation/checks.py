"""What several tests ask of a translation."""

import subprocess
import sys

import pytest


def assert_passes_ruff(source):
    """With the project's own rules."""
    pytest.importorskip("ruff")
    for command in (["check"], ["format", "--diff"]):
        arguments = [sys.executable, "-m", "ruff", *command, "--no-cache", "--stdin-filename", "model.py"]
        result = subprocess.run(arguments, input=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
