"""The notebooks set themselves up, and run from top to bottom on small models in place of the released ones.

To renew a notebook's stored outputs, run `jupyter execute --inplace` on a copy of it in an empty folder, and delete
any warnings from them.
"""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import nbclient
import nbformat
import numpy as np
import pytest

import jaxvae
from tests.planning.models import random_model

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
COLAB = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / ".ci" / "colab.txt").read_text(), re.M))
del COLAB["jax-cuda13-plugin"], COLAB["triton"]  # Each test says which runtime it is on.
DEMO = ROOT / "jaxvae" / "data" / "demo"
WHEEL = "jaxvae-0.2.0-py3-none-any.whl"
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


each_with_a_model = pytest.mark.parametrize(
    "path", [path for path in NOTEBOOKS if "your_own_model" not in path.name], ids=lambda path: path.stem
)


def is_picture(output):
    return bool({"image/png", "image/jpeg"} & output.get("data", {}).keys())


def offline(source, model):
    """Returns a cell's code with this model, and with nothing to download."""
    values = {"MODEL": str(model), "RIVALS": [], "WITH_LPIPS": False, "SIDE, STEPS, BATCH": (16, 2, 1)}
    for name, value in values.items():
        source = re.sub(f"^{name} = .*", f"{name} = {value!r}", source, flags=re.M)
    return source


@each_notebook
def test_it_is_valid_and_small(path):
    nbformat.validate(nbformat.read(path, as_version=4))
    assert path.stat().st_size < 400_000


@each_with_a_model
def test_it_is_stored_with_its_outputs_on_released_weights(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any('MODEL = "stabilityai/' in cell.source for cell in cells)
    outputs = [output for cell in cells for output in cell.outputs]
    assert any(map(is_picture, outputs))
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)
    texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]
    assert not re.findall(r"(?<![\w.])/\w+/\S*", "".join(texts)), "an output names a path on some machine"


def test_all_have_the_same_set_up():
    set_ups = {tuple(re.sub("NEEDS = .*", "", cell.source) for cell in code_cells(path)[:2]) for path in NOTEBOOKS}
    assert len(set_ups) == 1


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Runs the first cell in `tmp_path` on a pretended Colab runtime, and gives what it asks pip to install."""
    jax.devices()  # JAX looks for its plugins among the real distributions.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ, HOME=str(tmp_path)))
    cache = jax.config.values["jax_compilation_cache_dir"]

    def run_cell(packages=None, *, has_jaxvae=False, has_gpu=False, pip_error=b""):
        requested = []

        def run(command, **_):
            if "pip" not in command:
                return SimpleNamespace(returncode=int(not has_jaxvae))
            requested.extend(command[command.index("-q") + 1 :])
            return SimpleNamespace(returncode=int(bool(pip_error)), stderr=pip_error)

        installed = [SimpleNamespace(name=name, version=v) for name, v in (COLAB | (packages or {})).items()]
        monkeypatch.setattr("importlib.metadata.distributions", lambda: installed)
        monkeypatch.setattr("shutil.which", lambda name: has_gpu)
        monkeypatch.setattr("subprocess.run", run)
        exec(code_cells(NOTEBOOKS[0])[0].source, {})
        return requested

    yield run_cell
    jax.config.update("jax_compilation_cache_dir", cache)


@pytest.mark.parametrize(
    ("packages", "has_gpu", "extra", "kept"),
    [
        ({}, False, "", []),
        ({"jax_cuda13_plugin": "0.11.1", "triton": "3.6.0"}, True, "[cuda-keep-triton]", ["triton==3.6.0"]),
        ({"jax-cuda13-plugin": "0.9.0"}, True, "[cuda]", []),
        ({"jax-cuda12-plugin": "0.7.2"}, True, "[cuda12]", []),
        ({}, True, "[cuda12]", []),
        ({"jax": "0.11.2", "libtpu": "0.0.50"}, False, "", ["jax==0.11.2", "libtpu==0.0.50"]),
        ({"jax": "0.7.2", "libtpu": "0.0.17"}, False, "[tpu]", []),
    ],
    ids=["cpu", "colab gpu", "no triton", "cuda12", "gpu without a plugin", "colab tpu", "old tpu"],
)
def test_the_set_up_upgrades_the_runtimes_plugin_and_keeps_numpy(set_up, tmp_path, packages, has_gpu, extra, kept):
    (tmp_path / WHEEL).touch()
    expected = [f"jaxvae{extra} @ {(tmp_path / WHEEL).as_uri()}", *kept, f"numpy=={np.__version__}"]
    assert set_up(packages, has_gpu=has_gpu) == expected


@pytest.mark.parametrize("folder", ["my copy/notebooks", "my copy", "."])
def test_the_set_up_finds_a_checkout(set_up, tmp_path, monkeypatch, folder):
    checkout = tmp_path / "my copy"
    for name in ("jaxvae", "notebooks"):
        (checkout / name).mkdir(parents=True)
    (checkout / "jaxvae" / "py.typed").touch()
    monkeypatch.chdir(folder)
    assert set_up()[0] == f"jaxvae @ {checkout.as_uri()}"


def test_the_set_up_leaves_an_installed_jaxvae_alone_and_names_the_device(set_up, capsys, tmp_path):
    assert set_up(has_jaxvae=True) == []
    assert re.fullmatch(r"JAX \S+ on \d+ x .+\nBack end: \w+, in \w+\n", capsys.readouterr().out)
    assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / ".cache/jaxvae/notebooks")


def test_the_set_up_says_what_stops_it(set_up, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="Upload its wheel"):
        set_up()
    (tmp_path / WHEEL).touch()
    with pytest.raises(SystemExit, match="No space left"):
        set_up(pip_error=b"No space left")
    monkeypatch.setattr(jax, "__version__", COLAB["jax"])
    with pytest.raises(SystemExit, match="Restart"):
        set_up()


@pytest.mark.slow
@each_notebook
def test_it_draws_and_plays_with_every_cell_run_twice(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [
        nbformat.v4.new_code_cell(offline(cell.source, DEMO)) for cell in code_cells(path) for _ in range(2)
    ]
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    nbformat.write(notebook, tmp_path / path.name)  # to look at, with --basetemp
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert any(map(is_picture, outputs))
    plays = any("play(" in cell.source for cell in notebook.cells[4:])
    assert any("<video" in output.get("data", {}).get("text/html", "") for output in outputs) == plays


@pytest.mark.slow
@each_with_a_model
@pytest.mark.parametrize("family", os.environ.get("JAXVAE_NOTEBOOK_FAMILIES", "sdxl").split(","))
def test_it_runs_on_another_family(path, family, tmp_path, monkeypatch):
    """JAXVAE_NOTEBOOK_FAMILIES lists the tiny models of tests/reference.py to try."""
    monkeypatch.chdir(tmp_path)
    jaxvae.save(random_model(family), "model")
    monkeypatch.setattr("matplotlib_inline.backend_inline.set_matplotlib_formats", lambda *_, **__: None)
    drawn, names = [], {"Path": Path}  # It comes from the set-up, which is left out.
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: drawn.append(names["plt"].close()))
    sources = [offline(cell.source, "model") for cell in code_cells(path)[1:]]
    for source in sources:
        if "compare(port(" not in source:  # These cells do not use the model.
            exec(source, names)
    assert drawn
