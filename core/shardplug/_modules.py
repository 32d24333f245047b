"""Finding the parts of an `nn.Module`. A part that is shared appears under each of its paths."""

from torch import Tensor, nn


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters and then the buffers, by path."""
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(prefix, remove_duplicate=False)])


def rank_local_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have `rank_local = True`, and all modules inside them, by path.

    The plain inputs and outputs of such a module differ by rank, as under data parallelism.
    """
    return {
        path: module
        for prefix, marked in root.named_modules(remove_duplicate=False)
        if getattr(marked, "rank_local", None) is True
        for path, module in marked.named_modules(prefix=prefix, remove_duplicate=False)
    }
