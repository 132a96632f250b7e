"""The weights of a module that trains a pretrained causal model: how they are built, saved, loaded and exported."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from selftaught.files import hub
from selftaught.files.storage import new_folder
from selftaught.lightning_modules.base import Learner
from selftaught.reasoning.policy.model import Lora, Policy
from selftaught.reasoning.policy.objective import Objective
from selftaught.run import branches
from selftaught.strategies import shards
from selftaught.strategies.base import splits_layers


class CausalLearner(Learner):
    """The subclass's constructor sets these attributes."""

    name: str
    revision: str | None
    lora: Lora | None
    estimator: str
    objective: Objective
    gradient_checkpointing: bool
    share_prefixes: bool
    policy: Policy
    reference: Policy | None

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits of the token after each of `input_ids`, [rows, length]. `policy.tokenizer` makes those."""
        self._require_built()
        return self.policy.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def download(self) -> None:
        hub.download(self.name, self.revision)
        hub.from_pretrained("AutoTokenizer", self.name, revision=self.revision)

    def export(self, folder: str | Path) -> None:
        """Write a new folder that `transformers` loads, with any adapters merged and without the critic."""
        shards.require_whole(self)
        with new_folder(Path(folder)) as staging:
            self.policy.save(staging)

    def layers_to_shard(self) -> list[nn.Module]:
        return shards.layers_of(self)

    def _build(self, saved: dict[str, Any] | None) -> None:
        options = (self.estimator == "ppo", self.gradient_checkpointing, self.share_prefixes)
        self.policy = Policy(self.name, self.revision, self.lora, *options)
        self.policy.compiles = self.compiles
        if splits_layers(self._trainer):
            self.policy.follow(self.trainer.strategy.broadcast(self.policy.shares_prefixes))

    def _essentials(self) -> dict[str, Any]:
        return {"architecture": type(self.policy.model).__name__}

    def _pretrained_files(self) -> dict[str, Any]:
        tokenizer = self.policy.tokenizer
        own = {"vocabulary": tokenizer.get_vocab(), "chat_template": tokenizer.chat_template}
        return super()._pretrained_files() | own

    def _starting_weights(self, path: Path) -> dict[str, Tensor]:
        stored = super()._starting_weights(path).items()
        own = {name.removeprefix("policy."): value for name, value in stored if name.startswith("policy.")}
        others = {name: value for name, value in self.state_dict().items() if not name.startswith("policy.")}
        return others | {f"policy.{name}": value for name, value in self.policy.renamed(own).items()}

    def configure_model(self) -> None:
        if self._trainer is None and not self._built:  # this network depends on no DataModule
            self._build(None)
        super().configure_model()
        # Without its adapters, a model is its own starting point.
        if self.objective.kl_coefficient and self.reference is None and (self.lora is None or self.init_from):
            self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.configure_model()
        if (branch := branches.at(self._trainer, checkpoint)) and branch.alters("model.kl_coefficient"):
            # A reference that the parent lacked is the pretrained model, which this one holds by now.
            own, stored = self.state_dict(), checkpoint["state_dict"]
            added = {name: value for name, value in own.items() if name.startswith("reference.") and not self.init_from}
            checkpoint["state_dict"] = added | {
                k: v for k, v in stored.items() if k in own or not k.startswith("reference.")
            }
        super().on_load_checkpoint(checkpoint)
