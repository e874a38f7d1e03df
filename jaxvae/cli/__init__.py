"""The `jaxvae` command."""

from jaxvae.cli._main import main

__all__ = ["main"]
