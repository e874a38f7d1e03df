"""Which files belong to a model, so that no output takes the place of one."""

import os
import re
from pathlib import Path

from jaxvae.checkpoints._sources import local_path, locate

# The files of diffusers' and transformers' folders: configs, and weights with their variants, shards and indexes.
_PART_OF_A_MODEL = re.compile(
    r"(\w*config|model_index)\.json|((diffusion_)?pytorch_)?model[.-].*(safetensors|bin|json)"
)


def model_files(
    source: str | os.PathLike[str],
    *,
    config: object = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
) -> list[Path]:
    """The files that `load` reads with these arguments, and the other configs and weights of the same model.

    Those of a Hub id lie in the cache, and are downloaded if need be. Some may be links: compare with `Path.samefile`.
    """
    read = locate(source, revision=revision, subfolder=subfolder, variant=variant, filename=filename).files
    nearby = [path for file in read for path in file.parent.iterdir()]
    if (folder := local_path(source)) and folder.is_dir():
        nearby += [*folder.glob("*"), *folder.glob("*/*")]
    others = [path for path in nearby if _PART_OF_A_MODEL.fullmatch(path.name)]
    if isinstance(config, str | os.PathLike):
        others.append(Path(os.path.expanduser(config)))
    return sorted({path for path in (*read, *others) if path.is_file()})
