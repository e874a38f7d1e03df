"""An output replaces only the earlier output of the same origin. Each file carries a mark by which that is known."""

import dataclasses
import hashlib
import os
from pathlib import Path

from jaxvae.video._paths import check_output

_HEAD_BYTES = 64 << 20  # An MP4 keeps the mark after its index, which grows with its length.
_TAIL_BYTES = 256  # A GIF keeps it at its end.


@dataclasses.dataclass(frozen=True)
class Claim:
    """A claim says which existing file an output may replace.

    Attributes:
        origin: What the output is made from. The commands give the real path of their input.
        overwrite: Whether it may also replace a file that has another origin, or that jaxvae did not write.
    """

    origin: str = ""
    overwrite: bool = False

    @property
    def mark(self) -> str:
        """The text that goes into the output's metadata. It is a digest, so it gives no path away."""
        return f"jaxvae {hashlib.sha256(os.fsencode(self.origin)).hexdigest()[:32]}"

    def check(self, path: Path) -> None:
        """Refuses a path at which a file cannot be made, or at which it would replace a file without this mark."""
        check_output(path)
        if self.overwrite or not path.exists() or path.stat().st_size == 0:
            return
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            if self.mark.encode() in head or self.mark.encode() in file.read():
                return
        made = f"an earlier output from {self.origin}" if self.origin else "an earlier output of this function"
        raise OutputExistsError(
            f"{path} exists, and is not {made}; choose another output, or replace it with --overwrite "
            "(overwrite=True in Python)"
        )


class OutputExistsError(FileExistsError, ValueError):
    """Writing an output would destroy a file that is not known to be its earlier version."""
