"""Loading and saving checkpoints."""

from jaxvae.checkpoints._changes import differences as differences
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._errors import listing as listing
from jaxvae.checkpoints._inventory import model_files as model_files
from jaxvae.checkpoints._load import from_torch, load
from jaxvae.checkpoints._load import load_later as load_later
from jaxvae.checkpoints._mapping import matched as matched
from jaxvae.checkpoints._rewriting import without_wrappers as without_wrappers
from jaxvae.checkpoints._save import save
from jaxvae.checkpoints._single_file import check_single_file as check_single_file
from jaxvae.checkpoints._single_file import default_dtype as default_dtype
from jaxvae.checkpoints._single_file import loads_in_comfyui as loads_in_comfyui
from jaxvae.checkpoints._single_file import save_single_file as save_single_file
from jaxvae.checkpoints._slots import export as export
from jaxvae.checkpoints._slots import modules as modules
from jaxvae.checkpoints._slots import slots as slots
from jaxvae.checkpoints._state_dict import load_state_dict, state_dict
from jaxvae.checkpoints._torch_changes import Paddings as Paddings
from jaxvae.checkpoints._torch_changes import apply_paddings as apply_paddings
from jaxvae.checkpoints._torch_changes import layer_changes as layer_changes
from jaxvae.checkpoints._torch_changes import show_paddings as show_paddings
from jaxvae.checkpoints._torch_modules import is_torch_module as is_torch_module
from jaxvae.checkpoints._torch_modules import unwrap as unwrap

__all__ = ["CheckpointError", "from_torch", "load", "load_state_dict", "save", "state_dict"]
