"""Runs `jaxvae.cli.main` as the `jaxvae` program, or as `python -m jaxvae`, where it has the process to itself."""

import gc
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

_CODING_COMMANDS = ("encode", "decode", "roundtrip")
# The first two may divide the CPU, which can be done only before JAX starts. Help needs no device.
_OPTIONS_TO_PARSE_FIRST = ("--mesh", "--devices", "--help", "-h")


def takes_default_device(arguments: Sequence[str]) -> bool:
    """Returns whether it is plain, before parsing, that a command will run on JAX's default device."""
    has_files = len(arguments) >= 3
    is_coding = has_files and arguments[0] in _CODING_COMMANDS
    return is_coding and not any(argument.startswith(_OPTIONS_TO_PARSE_FIRST) for argument in arguments)


def run() -> int:
    """Runs the command. An accelerator takes a second or more to start, so it starts while the rest is imported."""
    gc.disable()  # What imports make lives to the end. Searching it for garbage, now and later, is time lost.
    import jax

    with ThreadPoolExecutor(1, "jaxvae-start") as pool:
        starting = pool.submit(jax.devices) if takes_default_device(sys.argv[1:]) else None
        from jaxvae.cli import main
    if starting:
        starting.result()  # JAX reports a failure only once, and would then go on with the CPU.
    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
