"""The top-level folder `kernels` shares its name with a package that transformers imports."""

import importlib.machinery
from pathlib import Path


def test_a_checkouts_root_does_not_hide_hugging_faces_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (theirs := tmp_path / "kernels" / "__init__.py").touch()
    spec = importlib.machinery.PathFinder.find_spec("kernels", [str(Path(__file__).parents[2]), str(tmp_path)])
    assert spec.origin == str(theirs)
