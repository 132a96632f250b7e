"""From logits to the log-probabilities of chosen tokens."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_ELEMENTS = 2**22


def log_probs_of(
    logits: Tensor, index: Tensor, targets: Tensor, temperature: float, entropy: bool, top_p: float = 1.0
) -> tuple[Tensor, Tensor | None]:
    """Of `targets` under rows `index`. In chunks that are recomputed, since copies of the logits would fill memory."""

    def summarise(chunk: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        log_probs = (chunk.float() / temperature).log_softmax(-1)
        columns = [log_probs[rows, tokens]]
        if entropy:
            columns.append(-(log_probs.exp() * log_probs).sum(-1)[rows])
        return torch.stack(columns)

    size = max(1, _CHUNK_ELEMENTS // logits.shape[1])
    chunks = logits.split(size)
    order = index.argsort(stable=True)
    owned = order.split(torch.bincount(index // size, minlength=len(chunks)).tolist())
    parts = [
        checkpoint(summarise, chunk, index[own] % size, targets[own], use_reentrant=False, preserve_rng_state=False)
        for chunk, own in zip(chunks, owned, strict=True)
    ]
    columns = torch.cat(parts, dim=1)[:, order.argsort()]
    return columns[0], columns[1] if entropy else None
