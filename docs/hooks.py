"""Adapts the manual, which is written to be read in the repository, for the site that MkDocs builds."""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"\[(?P<text>[^\[\]]+)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Makes the README the front page."""
    files.append(File.generated(config, "index.md", abs_src_path=str(DOCS.parent / "README.md")))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Makes links relative to the site. A link to another file of the repository becomes its text and its path."""

    def rewrite(link: re.Match[str]) -> str:
        target = (Path(str(page.file.abs_src_path)).parent / link["path"]).resolve()
        if target.is_relative_to(DOCS):
            return f"[{link['text']}]({target.relative_to(DOCS).as_posix()}{link['anchor'] or ''})"
        if not target.exists():  # MkDocs reports it if it is a link, and it may be code such as `f[0](x)`.
            return link[0]
        path = f"`{target.relative_to(DOCS.parent).as_posix()}`"
        return path if link["text"] == path else f"{link['text']} ({path})"

    return LINK.sub(rewrite, markdown)


class HideSpec(griffe.Extension):
    """Leaves `VAE.spec` and the constructor's `spec=` out of the reference, because only jaxvae itself uses them."""

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name == "VAE":
            cls.del_member("spec")
            del cls["__init__"].parameters["spec"]
