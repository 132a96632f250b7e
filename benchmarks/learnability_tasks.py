"""Puzzles on strings of digits, and a tiny model that supervised training has taught mostly the short ones."""

import random
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

DIGITS = "0123456789"
TASKS: dict[str, Callable[[str], str]] = {
    "largest": max,
    "first": lambda text: text[:2],
    "end": lambda text: text[-2:],
    "bottom": lambda text: "".join(sorted(text)[:3]),
    "outer": lambda text: text[0] + text[-1],
    "reverse": lambda text: text[::-1][:3],
    "next": lambda text: f"{(int(text[-2:]) + 1) % 100:02}",
    "add": lambda text: str(int(text[0]) + int(text[-1])),
    "mirror": lambda text: text[::-1],
    "triple": lambda text: str(3 * int(text)),
}
LENGTHS = range(4, 11, 2)
GROUPS = [f"{task}{length}" for task in TASKS for length in LENGTHS]
SPLITS = ("warm-up", "tuning", "tuning held out", "reported", "reported held out")
VOCABULARY = {token: place for place, token in enumerate(["<end>", "=", *DIGITS, *(task[0] for task in TASKS)])}


def puzzle(group: str, split: str, rng: random.Random) -> dict[str, str]:
    """A string of digits belongs to one split alone."""
    task = group.rstrip(DIGITS)
    while True:
        text = "".join(rng.choices(DIGITS, k=int(group.removeprefix(task))))
        if SPLITS[zlib.crc32(text.encode()) % len(SPLITS)] == split:
            return {"prompt": f"{task[0]}{text}=", "answer": TASKS[task](text), "group": group}


def puzzles(groups: Sequence[str], count: int, split: str, seed: int) -> list[dict[str, str]]:
    rng = random.Random(f"{split} {seed}")
    return [puzzle(groups[place % len(groups)], split, rng) for place in range(count)]


def warm_up(folder: Path, steps: int = 650, decay: float = 0.3) -> None:
    """Each further digit makes a puzzle `decay` times as common in the lessons."""
    tokenizer = Tokenizer(models.BPE(VOCABULARY, []))
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(VOCABULARY), bos_token_id=0, eos_token_id=0, **sizes)
    model, rng = transformers.LlamaForCausalLM(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    weights = [decay**length for _ in TASKS for length in LENGTHS]
    for step in range(steps):
        lessons = [puzzle(group, "warm-up", rng) for group in rng.choices(GROUPS, weights, k=32)]
        texts = [[VOCABULARY[each] for each in (*one["prompt"], *one["answer"], "<end>")] for one in lessons]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in texts], True, -100)
        labels = tokens.clone()
        for row, lesson in zip(labels, lessons, strict=True):
            row[: len(lesson["prompt"])] = -100
        optimizer.param_groups[0]["lr"] = 0.005 * min((step + 1) / 30, 1, 4 * (1 - step / steps))
        optimizer.zero_grad()
        model(input_ids=tokens.clamp(min=0), labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
