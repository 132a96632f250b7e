"""Tiny causal models that know the form of every answer, and choose its content at random."""

import functools
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from selftaught.reasoning.code.problems import Problem
from selftaught.reasoning.policy.model import Policy
from selftaught.reasoning.selfplay.styles import STYLES
from selftaught.reasoning.selfplay.tasks import Task

BODIES = {"double": "x * 2", "square": "x * x", "after": "x + 1", "same": "x"}
FUNCTIONS = {"double": lambda x: x * 2, "square": lambda x: x * x, "after": lambda x: x + 1}
PROBLEMS = [
    {
        "task_id": f"toy/{name}",
        "prompt": f"Write {name}.",
        "entry_point": name,
        "examples": [f"assert {name}(3) == {function(3)}"],
        "tests": [f"assert {name}({x}) == {function(x)}" for x in (5, 11)],
    }
    for name, function in FUNCTIONS.items()
]
CHAT = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}\n{% endfor %}<assistant>"


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _lesson(rng):
    """A task, what completes its brief opening, and the content of its answer block."""
    record, digit, bodies = rng.choice(PROBLEMS), rng.randrange(1, 5), list(BODIES.values())
    # Each problem has a favourite wrong answer, so a model that only grew more certain would get worse.
    place = PROBLEMS.index(record)
    body = bodies[rng.choice([place] * 3 + [(place + 1) % 3] * 5 + [3] * 2)]
    name, rest = record["entry_point"], f"(x):\n    return {body}\n"
    own = rest.replace("x", name[0])  # so that the model learns to tell the problems apart
    problem = Problem(record["task_id"], record["prompt"], name, tuple(record["examples"]))
    program = f"def f(x):\n    return {rng.choice(bodies)}"
    numbers = [str(rng.randrange(1, 10)) for _ in range(4)]
    pairs = tuple(zip(numbers[: rng.randint(1, 2)], numbers[2:], strict=False))
    argument, calls = f"```input {digit}```", f"({digit})\nf({digit + 1})\n```"
    proposal = Task(rng.choice(["propose_deduction", "propose_abduction"]), given=((program, "3"),) * rng.randint(1, 4))
    return rng.choice(
        [
            *[(Task("solve", problem=problem), own + "```", f"```python\ndef {name}{own}```")] * 3,
            (Task("input", problem=problem, inputs=("3", *numbers[: rng.randrange(3)])), f"({digit})\n", argument),
            (Task("deduction", program, numbers[0]), f" {digit}\n", f"```output {digit}```"),
            (Task("abduction", program, output=numbers[0]), f"({digit})\n", argument),
            (Task("induction", given=pairs, hint="The function works."), rest + "```", f"```python\ndef f{rest}```"),
            (Task("hint", program), " works.\n", "The function works."),
            (Task("propose_induction", program), calls, f"{argument}```input {digit + 1}```"),
            (proposal, f"{rest}f({digit})\n```", f"```python\ndef f{rest}```{argument}"),
        ]
    )


def _transcripts(style, count):
    rng = random.Random(0)
    for task, brief, answer in (_lesson(rng) for _ in range(count)):
        reply = brief if style == "brief" else f"</think><answer>{answer}</answer><end>"
        yield STYLES[style].message(task), STYLES[style].opening(task), reply


@functools.cache
def _tokenizer(style):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=["<end>"], show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(each) for each in _transcripts(style, 100)], trainer)
    return tokenizer


def untrained(folder, architecture="Llama", style="brief", chat=True, **settings):
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=_tokenizer(style), eos_token="<end>")
    wrapped.chat_template = CHAT if chat else None
    wrapped.save_pretrained(folder)
    sizes = {"vocab_size": 512, "hidden_size": 48, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0}
    if architecture not in ("Mamba",):
        sizes |= {"num_attention_heads": 4}
    if architecture in ("Llama", "Qwen2", "Mistral"):
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**sizes | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def taught(folder, architecture="Llama", style="brief", steps=220):
    policy = Policy(str(untrained(folder, architecture, style)))
    lessons = [
        (policy.encode(message, opening), [policy.tokenizer.encode(reply, add_special_tokens=False)])
        for message, opening, reply in _transcripts(style, steps * 8)
    ]
    optimizer = torch.optim.Adam(policy.parameters(), betas=(0.9, 0.95))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 10, 1 - step / steps)
        optimizer.zero_grad()
        (-policy(lessons[step::steps], 1.0).log_probs.mean()).backward()
        optimizer.step()
    policy.save(folder)
    return folder
