"""Next-token training on the batches of a curriculum.

Unlike the original's loop, it has no padding in the loss, reports on held-out text, and can follow a schedule.
"""

import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from selftaught.errors import UserError, require_at_least, require_betas, require_fraction
from selftaught.language.batches import IGNORED, TextBatch, TextSource
from selftaught.language.export import export_network
from selftaught.language.generation import continue_text
from selftaught.language.metrics import HeldOutLoss
from selftaught.language.networks.base import Architecture, Network, Output
from selftaught.language.networks.decoder import Decoder
from selftaught.language.tokenizer import Tokenizer, require_same_tokenizer, tokenizer_from_files
from selftaught.run import checkpoints, loop
from selftaught.run.exhibits import Exhibit, Table
from selftaught.strategies import shards
from selftaught.strategies.base import in_step, require_supported
from selftaught.strategies.muon import Muon

CHECKPOINT_KEY = "language"


class LanguageModel(LightningModule):
    """A causal language model that tells its DataModule how each sequence went.

    Args:
        network: `Decoder` (the default), `Pampar`, `Pretrained`, or an `Architecture` of your own.
        optimizer: `muon` updates the hidden matrices with Muon and the rest with AdamW.
        lr: The peak learning rate.
        weight_decay: Applied to matrices, not to gains and biases.
        betas: AdamW's. The first is also Muon's momentum.
        warmup_steps: Optimiser steps over which the rate rises to `lr`.
        decay_fraction: The closing share of the DataModule's `total_steps` over which the rate falls linearly to zero.
            The rate stays constant if this is 0 or the run has no end.
        init_from: A checkpoint or a run directory, whose weights and tokenizer start a new run.
        max_new_tokens: The length of a sample.
        temperature: Of sampling. 0 always takes the likeliest token.
        top_k: Sample among this many of the likeliest tokens. Null keeps all.
    """

    CHANGEABLE = (
        "init_from",
        "network.name",
        "max_new_tokens",
        "temperature",
        "top_k",
        "network.exit_threshold",
        "network.gradient_checkpointing",
    )
    """Settings that may differ when a run resumes. The first two may move, since the checkpoint has the weights."""
    PATHS = ("init_from", "network.name")
    """Settings that a run's config stores as absolute paths, where they name something on disk."""

    network: Network
    tokenizer: Tokenizer
    context: int

    def __init__(
        self,
        network: Architecture | None = None,
        optimizer: Literal["adamw", "muon"] = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        warmup_steps: int = 0,
        decay_fraction: float = 0.0,
        init_from: str | None = None,
        max_new_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = 40,
    ) -> None:
        super().__init__()
        require_at_least(0, lr=lr, weight_decay=weight_decay, warmup_steps=warmup_steps, temperature=temperature)
        require_at_least(1, max_new_tokens=max_new_tokens, top_k=top_k)
        require_fraction(decay_fraction=decay_fraction)
        require_betas(betas)
        self.architecture = network or Decoder()
        self.optimizer = optimizer
        self.lr = lr
        self.weight_decay = weight_decay
        self.betas = betas
        self.warmup_steps = warmup_steps
        self.decay_fraction = decay_fraction
        self.init_from = init_from
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.top_k = top_k
        self._step_losses: list[torch.Tensor] = []

    def forward(self, tokens: torch.Tensor) -> Output:
        return self.network(tokens)

    def training_step(self, batch: TextBatch, batch_idx: int) -> torch.Tensor:
        output = self.network(batch.inputs)
        # Packed rows are all full, so a mean of means is the mean over all of the step's tokens, on all ranks.
        row_losses = _token_losses(output.logits, batch.targets).mean(dim=1)
        loss = row_losses.mean()
        self.source.feed_back(row_losses.detach())
        self._log_step(loss.detach(), output)
        return loss if output.auxiliary_loss is None else loss + output.auxiliary_loss

    def _log_step(self, loss: torch.Tensor, output: Output) -> None:
        self._step_losses.append(loss)
        if not loop.ends_step(self.trainer):
            return
        losses, self._step_losses = self._step_losses, []
        if loop.step_is_logged(self.trainer):
            mean = loop.gather(self.trainer, torch.stack(losses)).mean()
            self.log("train/loss", mean, prog_bar=True)
            self.log("train/perplexity", mean.exp())
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"])
            self.log_dict({f"network/{name}": value for name, value in output.statistics.items()}, sync_dist=True)

    def configure_optimizers(self) -> Any:
        embeddings = {id(each.weight) for each in self.network.modules() if isinstance(each, nn.Embedding)}
        groups: dict[str, list[nn.Parameter]] = {"hidden": [], "outer": [], "vectors": []}
        for weight in self.network.parameters():
            shape = shards.shape_of(weight)
            outer = id(weight) in embeddings or len(shape) != 2 or shape[0] in (1, self.tokenizer.vocab_size)
            groups["vectors" if len(shape) < 2 else "outer" if outer else "hidden"].append(weight)
        parameters: list[dict[str, Any]] = [
            {"params": groups["hidden"], "muon": self.optimizer == "muon"},
            {"params": groups["outer"]},
            {"params": groups["vectors"], "weight_decay": 0.0},
        ]
        parameters = [group for group in parameters if group["params"]]  # as DeepSpeed would, under the scheduler
        kind = Muon if self.optimizer == "muon" else torch.optim.AdamW
        optimizer = kind(parameters, self.lr, self.betas, weight_decay=self.weight_decay, foreach=True)
        schedule = (self.warmup_steps, self.decay_fraction, self.source.total_steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, *schedule))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_validation_epoch_start(self) -> None:
        self.held_out = HeldOutLoss(self.source.topic_names, self.tokenizer.byte_lengths).to(self.device)

    def validation_step(self, batch: TextBatch, batch_idx: int) -> None:
        self.held_out.update(self._row_sums(batch), batch)

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        for name, value in self.held_out.compute().items():
            # The metric has already summed over ranks.
            self.log(f"{stage}/{name}", value, prog_bar=name == "loss", sync_dist=True, reduce_fx="max")

    on_test_epoch_start, test_step, on_test_epoch_end = (
        on_validation_epoch_start,
        validation_step,
        on_validation_epoch_end,
    )

    def _row_sums(self, batch: TextBatch) -> torch.Tensor:
        return _token_losses(self.network(batch.inputs).logits, batch.targets).sum(dim=1)

    @torch.no_grad()
    def score(self, batch: TextBatch) -> torch.Tensor:
        training = self.network.training
        self.network.eval()
        with self.trainer.precision_plugin.forward_context(), self._in_step():
            sums = self._row_sums(TextBatch(*(part.to(self.device) for part in batch)))
        self.network.train(training)
        return sums

    def _in_step(self) -> AbstractContextManager[None]:
        return in_step(self._trainer, self.network, lambda: self.network(torch.tensor([[0]], device=self.device)))

    def predict_step(self, batch: str, batch_idx: int) -> str:
        return self.generate(batch)

    @torch.no_grad()
    def generate(self, prompt: str) -> str:
        """The prompt and its continuation. torch's seed decides the sample. If layers are split, all ranks must ask."""
        with self._in_step():
            return continue_text(
                self.network,
                self.tokenizer,
                prompt,
                context=self.context,
                max_new_tokens=self.max_new_tokens,
                temperature=self.temperature,
                top_k=self.top_k,
            )

    def exhibits(self, scratch: Path) -> dict[str, Exhibit]:
        training, prompt = self.network.training, self.source.prompt
        self.network.eval()
        # All ranks draw the same sample, so they skip the same levels of a network with early exits.
        with torch.random.fork_rng([]), self.trainer.precision_plugin.forward_context():
            torch.default_generator.manual_seed(self.global_step)
            text = self.generate(prompt or "\n" * (self.tokenizer.end_id is None))
        self.network.train(training)
        return {"samples": Table(["step", "text"], [[self.global_step, text]])}

    def download(self) -> None:
        self.architecture.download()

    def export(self, folder: str | Path) -> None:
        """Write the network and its tokenizer to a new folder, in Hugging Face's format."""
        shards.require_whole(self)
        export_network(self.network, self.tokenizer, Path(folder))

    @property
    def source(self) -> TextSource:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "feed_back"):
            raise UserError("LanguageModel needs a DataModule such as Curriculum, which gives it a tokenizer.")
        return data

    def own_tokenizer(self) -> Tokenizer | None:
        if hasattr(self, "tokenizer"):
            return self.tokenizer
        if self.init_from is None:
            return self.architecture.own_tokenizer()
        return _tokenizer_in(checkpoints.load(checkpoints.locate(self.init_from)))

    def layers_to_shard(self) -> list[nn.Module]:
        return shards.layers_of(self)

    def setup(self, stage: str) -> None:
        require_supported(self.trainer)
        if hasattr(self, "network"):
            require_same_tokenizer(self.source.tokenizer, self.tokenizer, "the model")
        self.tokenizer, self.context = self.source.tokenizer, self.source.context

    def configure_model(self) -> None:
        if hasattr(self, "network") or not hasattr(self, "tokenizer"):
            return
        self.network = self.architecture.build(self.tokenizer, self.context)
        if self.init_from is not None and not self.source.has_checkpoint:
            weights = checkpoints.load(checkpoints.locate(self.init_from))["state_dict"]
            shards.require_fit(self, weights, f"init_from ({self.init_from})")
            self.load_state_dict(weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.header(checkpoint)
        checkpoint[CHECKPOINT_KEY] = {"tokenizer": self.tokenizer.files, "context": self.context}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = _tokenizer_in(checkpoint)
        if hasattr(self, "network"):
            require_same_tokenizer(self.tokenizer, saved, "the checkpoint")
        else:
            self.tokenizer, self.context = saved, checkpoint[CHECKPOINT_KEY]["context"]
            self.network = self.architecture.build(saved, self.context)
        shards.require_fit(self, checkpoint["state_dict"], "The checkpoint")


def _token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(targets)


def _rate(step: int, warmup: int, decay: float, total: int | None) -> float:
    rising = (step + 1) / warmup if warmup else math.inf
    falling = (total - step) / (decay * total) if total and decay else math.inf
    return max(0.0, min(1.0, rising, falling))


def _tokenizer_in(checkpoint: dict[str, Any]) -> Tokenizer:
    return tokenizer_from_files(checkpoints.section(checkpoint, CHECKPOINT_KEY, "LanguageModel")["tokenizer"])
