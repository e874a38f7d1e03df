"""A package's underscored modules are its own. import-linter holds the order of the packages, but cannot say this."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def trespasses(source, package):
    """The private modules and names that a module of `package` imports from outside it and the packages around it."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            parts = [*(node.module.split(".") if isinstance(node, ast.ImportFrom) else ()), *alias.name.split(".")]
            private = next((i for i, part in enumerate(parts) if part[0] == "_" and part[1] != "_"), None)
            if parts[0] == "jaxvae" and private and parts[:private] != package[:private]:
                yield ".".join(parts)


def test_the_rule_tells_a_trespass():
    source = "from jaxvae.nn._conv import Conv\nfrom jaxvae.models import _base\nimport jaxvae.nn.layer"
    assert list(trespasses(source, ["jaxvae", "models"])) == ["jaxvae.nn._conv.Conv"]


def test_no_package_imports_anothers_private_module():
    found = {}
    for folder, outer in ("jaxvae", []), ("kernels", ["jaxvae"]), ("examples", []), ("benchmarks", []):
        for path in (ROOT / folder).rglob("*.py"):
            package = [*outer, *path.parent.relative_to(ROOT).parts]
            found |= dict.fromkeys(trespasses(path.read_text(encoding="utf-8"), package), path.name)
    assert not found
