"""Lists a PyTorch module's weights, and says which submodules could each become one layer."""

import collections

from jaxvae.checkpoints import TorchModule
from jaxvae.translation._program import Call, Code, Path


class Weights:
    """The tensors of a module's state dict. One that has several names is known by its first."""

    def __init__(self, module: TorchModule) -> None:
        self.module = module
        state = module.state_dict(keep_vars=True)
        self.tensors = {name: x for name, x in state.items() if hasattr(x, "shape")}
        first: dict[int, Path] = {}
        self.paths = {name: first.setdefault(id(x), tuple(name.split("."))) for name, x in self.tensors.items()}
        self.aliases = {tuple(name.split(".")): path for name, path in self.paths.items() if name != ".".join(path)}

    def whole_layers(self) -> dict[Path, frozenset[str]]:
        """Returns the names of the weights of each submodule that has no others below it, and shares all or none."""
        names, holders = collections.defaultdict(set), set()
        for name in self.tensors:
            *owner, last = name.split(".")
            names[tuple(owner)].add(last)
            holders |= {tuple(owner[:length]) for length in range(len(owner))}
        for alias, path in self.aliases.items():
            if any(self.aliases.get((*alias[:-1], n)) != (*path[:-1], n) for n in names[alias[:-1]] | names[path[:-1]]):
                holders.add(path[:-1])
        return {path: frozenset(own - {"num_batches_tracked"}) for path, own in names.items() if path not in holders}

    def variable(self, path: Path) -> Call:
        """Returns the call that makes a weight which keeps PyTorch's layout."""
        import torch

        x = self.tensors[".".join(path)]
        dtype = "float32" if x.is_floating_point() else "bool_" if x.dtype == torch.bool else "int32"
        kind = "nnx.Param" if isinstance(x, torch.nn.Parameter) and x.is_floating_point() else "nnx.Variable"
        arguments = {"shape": tuple(x.shape), "dtype": Code(f"jnp.{dtype}")}
        return Call(kind, arguments, 2, {"dtype": Code("jnp.float32")}, template="{name}(jnp.zeros({arguments}))")
