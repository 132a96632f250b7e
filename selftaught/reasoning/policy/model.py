"""A Hugging Face causal model as a policy: its prompts, its log-probabilities and its values."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from selftaught.errors import UserError, require_at_least
from selftaught.files import hub
from selftaught.machine import cpu
from selftaught.machine.compiling import caller
from selftaught.reasoning.policy import adapters, chat, forest
from selftaught.reasoning.policy.decoding import Decoding, RowDecoding, TreeDecoding, padded
from selftaught.reasoning.policy.log_probs import log_probs_of

Messages = list[dict[str, Any]]
Weights = Mapping[str, Tensor]


@dataclass
class Lora:
    """Low-rank adapters, trained in place of the model's own weights.

    Args:
        rank: Of each adapter.
        alpha: An adapter's output is scaled by `alpha / rank`.
        targets: Names of the layers to adapt. Null is every linear layer but the output's.
    """

    CHANGEABLE = ("targets",)  # the weights' names show them

    rank: int = 16
    alpha: float = 32.0
    targets: list[str] | None = None

    def __post_init__(self) -> None:
        require_at_least(1, rank=self.rank)
        require_at_least(0, alpha=self.alpha)


class Scores(NamedTuple):
    """One entry for each answer token, in the order of prompts and then answers."""

    log_probs: Tensor
    entropies: Tensor | None
    values: Tensor | None


class Policy(nn.Module):
    """`model` and `tokenizer` are transformers' own. Dropout is always off, so that sampling and training agree."""

    compiles = False
    """Whether passes with gradients go through `torch.compile`."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        lora: Lora | None = None,
        critic: bool = False,
        gradient_checkpointing: bool = False,
        share_prefixes: bool = True,
    ) -> None:
        super().__init__()
        self.name = os.path.abspath(folder) if os.path.isdir(folder := os.path.expanduser(name)) else name
        self.commit = revision = hub.commit_of(name, revision)
        self.day = date.today()
        """What a chat template takes for today."""
        # Small updates vanish in the 16-bit weights that most models are stored in; the Trainer sets the precision.
        self.model = hub.from_pretrained("AutoModelForCausalLM", name, revision=revision, dtype=torch.float32)
        self.tokenizer = hub.from_pretrained("AutoTokenizer", name, revision=revision)
        if not self.tokenizer.encode("def f", add_special_tokens=False):
            raise UserError(f"{name} has no tokenizer. Save one beside the model with `save_pretrained`.")
        self.context: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}
        self.shares_prefixes = share_prefixes and self.model.device.type != "meta" and self._try_forest()
        cpu.speed_up_linear_layers(self.model)
        if lora is not None:
            adapters.add(self.model, lora.rank, lora.alpha, lora.targets)
        self.critic = None
        if critic:
            self.critic = nn.Linear(self.model.get_output_embeddings().weight.shape[1], 1)
            nn.init.zeros_(self.critic.weight)
            nn.init.zeros_(self.critic.bias)
            self.model.get_output_embeddings().register_forward_pre_hook(_keep_input)
        if gradient_checkpointing:
            if not self.model.supports_gradient_checkpointing:
                raise UserError(f"{name} does not support gradient_checkpointing. Turn it off.")
            self.model.activation_checkpointing_enable({"use_reentrant": False})
        self.train()

    def _try_forest(self) -> bool:
        """Only full, plain attention can follow a tree. A trial catches whatever else a model does along the row."""
        from transformers import DynamicCache, DynamicLayer

        model = self.model
        plain = all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
        if not (plain and model.is_backend_compatible() and model.config._attn_implementation == "sdpa"):
            return False
        rows = [[5, 9, 3, 7], [5, 9, 8, 4], [6, 2, 2, 1]]
        trial = forest.Forest([rows[:2], rows[2:]], model.device)
        index = torch.tensor([path for paths in trial.paths for path in paths])
        with torch.no_grad():
            expected = model(input_ids=torch.tensor(rows)).logits
            forest.install(model)
            try:
                found = model(**forest.inputs_of(trial), logits_to_keep=index.flatten()).logits[0]
                if torch.allclose(found.view_as(expected), expected, rtol=0, atol=1e-4 * float(expected.abs().max())):
                    return True
            except (RuntimeError, TypeError, ValueError, IndexError):
                pass
        model.set_attn_implementation("sdpa")
        return False

    def follow(self, shares_prefixes: bool) -> None:
        """Take the result of another rank's trial, which a model without weights cannot run."""
        if shares_prefixes and not self.shares_prefixes:
            forest.install(self.model)
        self.shares_prefixes = shares_prefixes

    def encode(self, message: str, opening: str, earlier: Sequence[dict[str, Any]] = ()) -> list[int]:
        """A user's message after any `earlier` ones, and the beginning of the reply."""
        turns = [*earlier, {"role": "user", "content": message}]
        if self.tokenizer.chat_template is None:
            return self.tokenizer.encode(chat.transcript(turns) + opening, verbose=False)
        text = chat.rendered(self.tokenizer, turns, self.day)
        if text.rstrip().endswith("<think>"):  # the opening decides whether the model thinks
            text = text.rstrip().removesuffix("<think>")
        return self.tokenizer.encode(text + opening, add_special_tokens=False, verbose=False)

    def encode_prompt(self, prompt: str | Messages) -> list[int]:
        """A string is continued as it is. Messages go through the chat template; an assistant's last is continued."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, verbose=False)
        if self.tokenizer.chat_template is None:
            raise UserError("The model has no chat template, so it takes no messages. Give the prompts as strings.")
        text = chat.rendered(self.tokenizer, prompt, self.day)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `tokens`. Some tokenizers drop a leading space unless they see what comes before it."""
        if before := list(after[-4:]):
            return self.decode([*before, *tokens])[len(self.decode(before)) :]
        kept = [token for token in tokens if token not in self.end_tokens]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def decoding(self, prompts: Sequence[Sequence[int]]) -> Decoding:
        self.model.eval()
        return (TreeDecoding if self.shares_prefixes else RowDecoding)(self.model, prompts)

    def forward(
        self,
        groups: Sequence[tuple[list[int], list[list[int]]]],
        temperature: float,
        entropy: bool = False,
        top_p: float = 1.0,
    ) -> Scores:
        """Score each prompt's answers under the distribution that sampling at `temperature` draws from."""
        self._drop_nothing()
        device, compiles = self.model.device, self.compiles and torch.is_grad_enabled()
        rows = [[prompt + answer[:-1] for answer in answers] for prompt, answers in groups]
        targets = torch.tensor([token for _, answers in groups for answer in answers for token in answer])
        starts = [len(prompt) - 1 for prompt, answers in groups for _ in answers]
        if self.shares_prefixes:
            layout = forest.Forest(rows, device)
            paths = [path for group in layout.paths for path in group]
            nodes = torch.tensor([node for path, start in zip(paths, starts, strict=True) for node in path[start:]])
            kept, index = nodes.unique(return_inverse=True)
            inputs = (layout.as_tensors() if compiles else forest.inputs_of(layout)) | {
                "logits_to_keep": kept.to(device)
            }
        else:
            flat = [row for group in rows for row in group]
            inputs = {"input_ids": padded(flat, device), "use_cache": False}
            width, skipped = max(map(len, flat)), 0
            if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
                skipped = min(starts)
                inputs["logits_to_keep"] = width = width - skipped
            spans = enumerate(zip(starts, flat, strict=True))
            index = torch.cat([torch.arange(start, len(row)) + n * width - skipped for n, (start, row) in spans])
        logits = caller(compiles, True)(self.model, **inputs).logits.flatten(0, 1)
        hidden = vars(self.model.get_output_embeddings()).pop("last_input", None)
        index = index.to(device)
        log_probs, entropies = log_probs_of(logits, index, targets.to(device), temperature, entropy, top_p)
        values = None if self.critic is None else self.critic(hidden.flatten(0, 1)).float()[index, 0]
        return Scores(log_probs, entropies, values)

    def _drop_nothing(self) -> None:
        """Evaluation mode, except that a layer recomputes itself in the backward pass only while in training mode."""
        self.model.eval()
        for module in self.model.modules():
            if getattr(module, "gradient_checkpointing", False) and torch.is_grad_enabled():
                module.training = True
                for name, value in vars(module).items():
                    if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                        setattr(module, name, 0.0)

    def without_adapters(self) -> AbstractContextManager[None]:
        return adapters.disabled(self.model)

    def renamed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Another policy's weights as ours. Adapters or a critic that it lacks stay fresh, and a spare critic goes."""
        fresh = self.state_dict()
        names = {name.replace(".base_layer.", "."): name for name in fresh}
        given = {names.get(name.replace(".base_layer.", "."), name): value for name, value in weights.items()}
        given = {name: value for name, value in given.items() if self.critic or not name.startswith("critic.")}
        return {name: value for name, value in fresh.items() if ".lora_" in name or name.startswith("critic.")} | given

    def save(self, folder: Path, weights: Weights | None = None, dtype: torch.dtype | None = None) -> None:
        """Write an ordinary model of the original architecture, with any adapters merged into its weights.

        `weights` is a whole state dict of this policy, in place of the live one. Without `dtype`, each weight gets the
        type that it has in the pretrained model.
        """
        own = self._of_model(weights)
        floats = (adapters.plain_name(name) for name, value in own.items() if value.is_floating_point())
        dtypes = hub.stored_dtypes(self.name, self.commit) if dtype is None else dict.fromkeys(floats, dtype)
        hub.save_model(self.model, adapters.merged(self.model, own, dtypes), Path(folder))
        self.tokenizer.save_pretrained(folder)

    def save_adapter(self, folder: Path, weights: Weights | None = None) -> None:
        """Write the adapters alone, as PEFT and vLLM load them. `weights` is as for `save`, and needs only theirs."""
        adapters.save(self.model, self._of_model(weights), Path(folder), self.name, self.commit)

    def _of_model(self, weights: Weights | None) -> dict[str, Tensor]:
        entries = (self.state_dict() if weights is None else weights).items()
        return {name.removeprefix("model."): value for name, value in entries if name.startswith("model.")}


def _keep_input(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.last_input = inputs[0]
