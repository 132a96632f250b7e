"""Continuing a prompt, one token at a time, with the network's cache."""

import logging
from contextlib import suppress

import torch

from selftaught.errors import UserError
from selftaught.language.export import as_exported
from selftaught.language.networks.base import Network
from selftaught.language.tokenizer import SENTENCEPIECE_FILE, Tokenizer

log = logging.getLogger(__name__)


@torch.no_grad()
def continue_text(
    network: Network,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    context: int,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
) -> str:
    """The prompt and what follows it, up to the end of the document. The network never sees more than `context`."""
    if SENTENCEPIECE_FILE in tokenizer.files:
        # The two libraries break a unigram model's ties, and write broken bytes, each in its own way.
        with suppress(UserError):
            tokenizer = as_exported(tokenizer)
    given = tokenizer.start_ids + tokenizer.encode(prompt)
    if prompt and not given and tokenizer.end_id is None:  # it has dropped the whole prompt, such as a newline
        given = tokenizer.encode(".")
    if (read := tokenizer.decode(given)) != prompt:
        log.warning(
            "The tokenizer changes the prompt, which the model reads as %s%r.", "..." * (len(read) > 200), read[-200:]
        )
    if not given:
        if tokenizer.end_id is None:
            raise UserError("This tokenizer has no token that separates documents, so it needs a prompt.")
        given = [tokenizer.end_id]
    device = next(network.parameters()).device
    tokens, unseen, cache, seen = list(given), given[-context:], network.new_cache(), 0
    for _ in range(max_new_tokens):
        if seen + len(unseen) > context:
            unseen, cache, seen = tokens[-max(1, context // 2) :], network.new_cache(), 0
        logits = network(torch.tensor([unseen], device=device), cache).logits[0, -1, : tokenizer.vocab_size]
        seen += len(unseen)
        token = _pick(logits.float().cpu(), temperature, top_k)
        if token == tokenizer.end_id:
            break
        tokens.append(token)
        unseen = [token]
    # Decoded alone, the new tokens would lose their leading space. Together, a broken byte can spoil those before it.
    whole = tokenizer.decode(tokens)
    return _joined(
        prompt, read, whole[len(read) :] if whole.startswith(read) else tokenizer.decode(tokens[len(given) :])
    )


def _joined(prompt: str, read: str, continuation: str) -> str:
    """The space between the two appears once, whether the tokenizer dropped it from the prompt or added it."""
    typed, kept = (len(text) - len(text.rstrip()) for text in (prompt, read))
    if typed > kept:
        return prompt + continuation.removeprefix(" ")
    return prompt + " " * (kept > 0 and typed == 0) + continuation


def _pick(logits: torch.Tensor, temperature: float, top_k: int | None) -> int:
    if temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    return int(tokens[torch.multinomial(((best - best[0]) / temperature).softmax(-1), 1)])
