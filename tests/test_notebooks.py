"""The notebooks run from top to bottom on the demo model. Each asserts what it sets out to show."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_it_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))


@each_notebook
def test_the_first_cell_installs_only_what_is_missing(path, monkeypatch):
    cell, commands = code_cells(nbformat.read(path, as_version=4))[0].source, []
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    exec(cell, {})
    assert commands == []

    with monkeypatch.context() as bare:
        bare.setattr("importlib.util.find_spec", lambda name: None)
        with pytest.raises(RuntimeError, match="Set SOURCE"):
            exec(cell, {})
        exec(cell.replace('SOURCE = ""', 'SOURCE = "my/checkout"'), {})
    (command,) = commands
    assert {"my/checkout", "scikit-image"} <= set(command) and "jaxvae" not in command


@pytest.mark.slow
@each_notebook
def test_it_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    nbformat.write(notebook, tmp_path / path.name)  # to look at, with --basetemp
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
