"""The manual: its examples run, its links and paths resolve, and its reference lists the public interface."""

import ast
import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote

import pytest

import jaxvae

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.M | re.S)


def script(markdown):
    """Returns the page's Python, with each line where it stands on the page, so that a traceback points there."""
    lines = []
    for block in FENCE.finditer(markdown):
        if block["language"] == "python":
            lines += [""] * (markdown.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", prose):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                yield link


def cases(pages, *marks):
    return [pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks) for page in pages]


@pytest.mark.parametrize(
    "page", cases([README]) + cases([page for page in PAGES if script(page.read_text())], pytest.mark.slow)
)
def test_examples_run(page, tmp_path):
    code = script(page.read_text())
    assert code, "the page has no example that runs"
    # A process of its own keeps a page's settings, such as its mesh, from the other tests.
    runner = f"import sys; exec(compile(sys.stdin.read(), {str(page)!r}, 'exec'), {{'__name__': '__main__'}})"
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "HF_HUB_OFFLINE": "1", "MPLBACKEND": "agg"}
    result = subprocess.run(
        [sys.executable, "-c", runner],
        input=code,
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]


def test_examples_are_found():
    page = "```python\na\n```\n```sh\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script(page).split("\n") == ["", "a", *[""] * 6, "c"]


@pytest.mark.parametrize(
    "page", cases([README, *PAGES, *ROOT.glob("*/README.md"), ROOT / "jaxvae/data/demo/README.md"])
)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`.c\n[x](page.md#a-bc) [x](#d) ![x](gone.png) [x](https://example.org) `f[0](x)`\n")
    assert list(broken_links(page)) == ["#d", "gone.png"]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"docs/{page.name}" not in README.read_text()] == []


@pytest.mark.parametrize("page", cases([README, *PAGES]))
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"[`\s]((?:jaxvae|kernels|tests|benchmarks|examples)/[\w./]*\w)", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    cache_folder = "jaxvae/programs"
    assert [path for path in paths if path != cache_folder and not (ROOT / path).exists()] == []


def defined_names(node, prefix=""):
    """Yields the functions, classes and variables that a module defines, and those of its classes after a dot."""
    for child in node.body:
        if isinstance(child, ast.Assign):
            yield from (prefix + ast.unparse(target) for target in child.targets)
        elif isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield prefix + child.name
            if isinstance(child, ast.ClassDef):
                yield from defined_names(child, f"{prefix}{child.name}.")


ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_decode_that_the_architecture_follows_exists():
    steps = re.findall(r"^\| (\d+) \| `(\S+)` \| `(\S+)` \|", ARCHITECTURE, re.M)
    assert [int(number) for number, _, _ in steps] == list(range(1, len(steps) + 1))
    assert steps[0][2] == "VAE.decode" and any(path.startswith("kernels/") for _, path, _ in steps)
    missing = [name for _, path, name in steps if name not in defined_names(ast.parse((ROOT / path).read_text()))]
    assert missing == []


def test_the_architecture_lists_the_packages_in_the_order_of_the_import_contract():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    section = ARCHITECTURE.split("## Packages")[1].split("\n## ")[0]
    rows = [re.findall(r"`(?:jaxvae/)?(\w+)", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert ["__main__", *map(" | ".join, rows)] == contract["layers"]


REFERENCE = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S))
INTERNAL = {"compilation", "families", "kernels", "runtime", "vae"}


def test_the_reference_has_every_public_package():
    packages = {module.name for module in pkgutil.iter_modules(jaxvae.__path__) if module.ispkg} - INTERNAL
    assert set(REFERENCE) == {"jaxvae", "jaxvae.kernels.cat_pad", *(f"jaxvae.{name}" for name in packages)}


@pytest.mark.parametrize("package", REFERENCE)
def test_the_reference_lists_exactly_the_public_names(package):
    section = REFERENCE[package]
    listed = [name.removeprefix(f"{package}.") for name in re.findall(r"^::: (\S+)", section, re.M)]
    described_elsewhere = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (.*?) \|", section, re.M)))
    assert sorted(listed + described_elsewhere) == sorted(importlib.import_module(package).__all__)
