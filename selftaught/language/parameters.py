"""Which of a network's weights the optimiser treats alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def parameter_groups(
    network: nn.Module, vocab_size: int, shape_of: Callable[[Tensor], torch.Size] = Tensor.size
) -> dict[str, list[nn.Parameter]]:
    """`hidden` matrices, the `outer` ones that read or write tokens, and `vectors`. Checkpoints keep this order."""
    embeddings = {id(each.weight) for each in network.modules() if isinstance(each, nn.Embedding)}
    groups: dict[str, list[nn.Parameter]] = {"hidden": [], "outer": [], "vectors": []}
    for weight in network.parameters():
        shape = shape_of(weight)
        outer = id(weight) in embeddings or len(shape) != 2 or shape[0] in (1, vocab_size)
        groups["vectors" if len(shape) < 2 else "outer" if outer else "hidden"].append(weight)
    return groups
