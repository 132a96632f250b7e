"""From logits to the log-probabilities of chosen tokens."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_ELEMENTS = 2**22
_USUAL_NUCLEUS = 256


@torch.no_grad()
def nucleus(probs: Tensor, top_p: Tensor | float) -> Tensor:
    """A mask of each row's fewest likeliest tokens that together reach `top_p`, and of any that tie with the last."""
    wanted = torch.as_tensor(top_p, device=probs.device).expand(len(probs), 1)

    def floor(descending: Tensor, mass: Tensor) -> Tensor:
        return descending.gather(1, (descending.cumsum(-1)[:, :-1] < mass).sum(-1, keepdim=True))

    # Sorting a whole vocabulary is slow, and few rows need it.
    likeliest = probs.topk(min(_USUAL_NUCLEUS, probs.shape[1])).values
    floors = floor(likeliest, wanted)
    wide = ((likeliest.sum(-1, keepdim=True) < wanted) & (wanted < 1))[:, 0]
    floors[wide] = floor(probs[wide].sort(descending=True).values, wanted[wide])
    return ~(probs < floors) | (wanted >= 1)  # which keeps a NaN, for the caller to find


def log_probs_of(
    logits: Tensor, index: Tensor, targets: Tensor, temperature: float, entropy: bool, top_p: float = 1.0
) -> tuple[Tensor, Tensor | None]:
    """Of `targets` under rows `index`. In chunks that are recomputed, since copies of the logits would fill memory.

    Below a `top_p` of 1, the distribution is the nucleus that sampling draws from, widened by a target that an update
    has pushed out of it. The entropy is always that of the whole vocabulary.
    """

    def summarise(chunk: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        log_probs = (chunk.float() / temperature).log_softmax(-1)
        columns = [log_probs[rows, tokens]]
        if top_p < 1:
            probs = log_probs.exp()
            kept = nucleus(probs, top_p)
            columns[0] = columns[0] - ((probs * kept).sum(-1)[rows] + probs[rows, tokens] * ~kept[rows, tokens]).log()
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
