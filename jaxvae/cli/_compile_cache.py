"""The option that keeps the commands' compiled programs between runs."""

from typing import Annotated

import jax
import platformdirs
import typer

from jaxvae.cli._report import note, one_line
from jaxvae.compilation import persistent_cache


def options(
    context: typer.Context,
    compile_cache: Annotated[
        bool, typer.Option(envvar="JAXVAE_COMPILE_CACHE", help="Keep compiled programs in your cache folder.")
    ] = True,
) -> None:
    """Takes the options before a command's name. A cache that the user has set up for JAX stays where it is."""
    if not compile_cache:
        return
    context.with_resource(persistent_cache.exporting_steps())
    context.with_resource(persistent_cache.replacing_damaged_entries())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = platformdirs.user_cache_path("jaxvae", ensure_exists=True)
        except OSError as error:
            note(f"compiled programs will not be kept ({one_line(error)}); --no-compile-cache skips the attempt")
        else:
            context.with_resource(persistent_cache.caching_in(folder / "programs"))
