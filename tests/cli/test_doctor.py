"""`jaxvae doctor` says what will run and why, and fails when something is broken."""

import json

import jax
import pytest

from jaxvae.cli import _doctor, main
from jaxvae.kernels.conv import table
from tests import reference
from tests.kernels.toy import Toy

pytestmark = pytest.mark.usefixtures("no_known_faults")


def run(capsys, *arguments):
    status = main([*arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_sound_installation_passes_and_is_described(capsys, monkeypatch, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "weights").write_bytes(bytes(1234))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "models"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    status, facts = run(capsys, "--compile-cache", "doctor")
    assert (status, facts["problems"], facts["versions"]["jax"]) == (0, [], jax.__version__)
    assert len(facts["devices"]) == jax.device_count()
    hopper, triton, tpu, xla, _ = facts["back_ends"]["bfloat16"]
    assert "needs a Hopper GPU" in hopper["detail"] and triton["status"] == "declined"
    assert "passed its check" in tpu["detail"] and (xla["name"], xla["status"]) == ("xla", "default")
    assert facts["caches"]["model"]["bytes"] == 1234
    assert facts["caches"]["compilation"]["folder"].startswith(str(tmp_path))


def test_a_kernel_that_is_wrong_fails_it_even_where_it_was_tested(capsys, monkeypatch):
    monkeypatch.setattr(Toy, "is_tested", lambda *_: True)
    monkeypatch.setattr(table, "BACK_ENDS", (Toy(0.5), *table.BACK_ENDS))
    assert main(["doctor"]) == 1
    (problem,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("PROBLEM"))
    assert "toy failed its check against XLA" in problem and "pip install" in problem


def test_a_gpu_that_jax_does_not_see_fails_it(capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name == "nvidia-smi")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": None})
    status, facts = run(capsys, "doctor")
    assert status == 1 and "JAX finds no GPU" in facts["problems"][0]


@pytest.mark.slow
def test_speed_times_every_usable_back_end(capsys, monkeypatch):
    monkeypatch.setattr(_doctor, "_SPEED_CONFIG", reference.config("wan2.1"))
    status, facts = run(capsys, "doctor", "--speed")
    assert status == 0 and [row["back_end"] for row in facts["speed"]] == ["tpu", "xla"]
    assert all(row["seconds"] > 0 and row["difference"] < 1e-4 for row in facts["speed"])
