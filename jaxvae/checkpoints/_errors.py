"""The error that a bad checkpoint raises, and the limits on what is parsed."""

import contextlib
from collections.abc import Iterable, Iterator

# Safetensors headers, pickles, zip directories and JSON files describe tensors; they hold none. The largest all-in-one
# checkpoints need a megabyte or two.
MAX_HEADER_BYTES = 16 * 2**20


class CheckpointError(ValueError):
    """A checkpoint is damaged, unsafe, not a supported VAE, or does not fit the model."""


class NoFamily(CheckpointError):
    """A config or a module is of a class that none of the families implements."""

    def __init__(self, message: str, class_name: object = None) -> None:
        super().__init__(message)
        self.class_name = class_name


def check_header_size(size: int, what: str) -> None:
    """Refuses a header of `size` bytes before it is read."""
    if size > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{what} takes {size:,} bytes, over the limit of {MAX_HEADER_BYTES // 2**20} MiB. "
            "The file is probably damaged: download it again."
        )


def truncated(path: object, symptom: str) -> CheckpointError:
    """Returns the error for a file whose parts do not fit together, most often after an interrupted download."""
    return CheckpointError(f"{path} is truncated or damaged ({symptom}). Download it again.")


def listing(items: Iterable[str], most: int = 12) -> str:
    """Joins the first few items for a message, and counts the rest."""
    items = list(items)
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


@contextlib.contextmanager
def naming_checkpoint(where: str) -> Iterator[None]:
    """Reports a family's objection to tensors or to a config as a fault of the checkpoint `where`."""
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"Cannot load {where}. {error}") from error
