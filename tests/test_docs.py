"""The manual: its examples run, its links resolve, and its reference names the whole public interface."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import jaxvae

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\s*\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.M | re.S
)


def script(markdown):
    """The page's runnable Python, each line where it stands on the page, so that a traceback points there."""
    lines = []
    for block in FENCE.finditer(markdown):
        if block["language"] == "python" and not block["skip"]:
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


def test_examples_are_found_unless_marked():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n- item\n  ```python\n  d\n  ```\n"
    assert script(page).split("\n") == ["", "a", *[""] * 10, "d"]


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


MODULES = ["jaxvae", *(f"jaxvae.{m.name}" for m in pkgutil.iter_modules(jaxvae.__path__) if not m.name.startswith("_"))]


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_names_every_public_name(name):
    sections = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S))
    public = getattr(importlib.import_module(name), "__all__", [])
    assert [item for item in public if not re.search(rf"`{item}\b", sections.get(name, ""))] == []


def test_the_reference_names_every_method_of_a_vae():
    ours = [cls for cls in jaxvae.VAE.__mro__ if cls.__module__.startswith("jaxvae")]
    public = {name for cls in ours for name in (*vars(cls), *cls.__annotations__) if not name.startswith("_")}
    assert [name for name in public if not re.search(rf"`{name}\b", (ROOT / "docs/api.md").read_text())] == []
