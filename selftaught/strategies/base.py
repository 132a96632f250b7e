"""What the sharding strategies share: building on one rank, passes outside a step, and checkpoints.

A checkpoint is one file with whole tensors, in the layout that a single process writes. So any strategy and any
number of ranks resumes it, and a save is as safe as any other. The first rank's host memory must hold it.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from selftaught.errors import UserError
from selftaught.files.class_paths import Recorded
from selftaught.run import checkpoints
from selftaught.run.protocols import Layered
from selftaught.strategies import shards
from selftaught.strategies.muon import Muon
from selftaught.strategies.shards import Piece

T = TypeVar("T")


class Sharded(Recorded, Strategy):
    _optimizer: Optimizer
    _pieces: list[list[Piece]]
    """For each of the optimiser's groups, this rank's piece of each weight that the module put there."""

    @property
    @abstractmethod
    def splits_layers(self) -> bool:
        """Whether a pass through the module needs all ranks."""

    @abstractmethod
    def require_able(self, module: LightningModule, trainer: Trainer) -> None:
        """Refuse what this strategy cannot run. It needs no other rank, so the command asks before any has started."""

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _layers(self) -> list[nn.Module]:
        return self._module.layers_to_shard() if isinstance(self._module, Layered) else []

    def _units(self) -> Iterator[nn.Module]:
        """Each layer and then the rest, with the first rank's weights. Split each before asking for the next."""
        shards.tie_as_first_rank(self._module)
        for unit in [*self._layers(), self._module]:
            shards.receive(unit, self.root_device)
            yield unit

    def _adopt(self, optimizer: Optimizer, pieces: list[list[Piece]]) -> None:
        self._optimizer, self._pieces = optimizer, pieces
        if isinstance(optimizer, Muon):
            optimizer.pieces = [piece for group in pieces for piece in group]

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with shards.hollow() if self.splits_layers and not self.is_global_zero else nullcontext():
            yield

    @contextmanager
    def in_step(self, model: nn.Module, idle: Callable[[], object]) -> Iterator[None]:
        def any_busy(busy: bool) -> bool:
            return bool(self.reduce(torch.tensor(int(busy), device=self.root_device), reduce_op="sum"))

        def announce(*_: object) -> None:
            any_busy(True)

        with model.register_forward_pre_hook(announce, prepend=True):
            yield
        while any_busy(False):
            idle()

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # the weights load before they are split

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True) if self.is_global_zero else torch.empty(0)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        entries, wholes = self._module.state_dict(keep_vars=True), {}
        for key, tensor in {id(each): each for each in entries.values() if torch.is_tensor(each)}.items():
            piece = shards.piece_of(tensor)
            wholes[key] = self._kept(piece.gather(piece.holder) if piece else tensor)
        return {name: wholes.get(id(value), value) for name, value in entries.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state, groups, first = {}, [], 0
        for group, pieces in zip(self._optimizer.param_groups, self._pieces, strict=True):
            groups.append(group | {"params": list(range(first, first + len(pieces)))})
            for number, piece in enumerate(pieces, first):
                if held := self._optimizer.state.get(piece.holder):
                    state[number] = {
                        key: self._kept(piece.gather(value)) if _is_elementwise(value) else copy.deepcopy(value)
                        for key, value in sorted(held.items())
                    }
            first += len(pieces)
        return {"state": state, "param_groups": groups}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        # The file is mapped, so a rank reads only its pieces. What outlives the loading must not depend on the file.
        checkpoint = checkpoints.load(Path(checkpoint_path))
        large = ("state_dict", "optimizer_states")
        return {key: value if key in large else copy.deepcopy(value) for key, value in checkpoint.items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        weights = dict(checkpoint["state_dict"])
        if any(shards.piece_of(weight) for weight in self._module.parameters()):  # as in `test` after `fit`
            shards.require_fit(self._module, weights, "The checkpoint")
            for name, tensor in self._module.state_dict(keep_vars=True).items():
                # The module gives its own piece for a weight that the checkpoint leaves out.
                if (piece := shards.piece_of(tensor)) and not shards.piece_of(whole := weights.pop(name)):
                    piece.within(piece.holder).copy_(piece.cut_from(whole))
            strict = False
        with self.model_sharded_context():
            self._module.load_state_dict(weights, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (saved,) = checkpoint["optimizer_states"]
        groups = zip(self._optimizer.param_groups, saved["param_groups"], self._pieces, strict=True)
        for group, saved_group, pieces in groups:
            group.update({key: value for key, value in saved_group.items() if key != "params"})
            for number, piece in zip(saved_group["params"], pieces, strict=True):
                held = self._optimizer.state[piece.holder]
                for key, value in saved["state"].get(number, {}).items():
                    if _is_elementwise(value):
                        if key not in held:
                            held[key] = torch.zeros_like(piece.holder)
                        piece.within(held[key]).copy_(piece.cut_from(value))
                    elif torch.is_tensor(value) and (group.get("fused") or group.get("capturable")):
                        held[key] = value.to(self.root_device, copy=True)
                    else:
                        held[key] = copy.deepcopy(value)


def _is_elementwise(value: object) -> bool:
    """Unlike a count of steps."""
    return torch.is_tensor(value) and value.ndim > 0


def splits_layers(trainer: Trainer | None) -> bool:
    return trainer is not None and isinstance(trainer.strategy, Sharded) and trainer.strategy.splits_layers


def in_step(trainer: Trainer | None, model: nn.Module, idle: Callable[[], object]) -> AbstractContextManager[None]:
    """For calling `model` outside a step, without gradients. All ranks enter, and each calls it as often as it needs.

    Where layers are split, a rank that has finished makes passes with `idle` until the others have too.
    """
    return trainer.strategy.in_step(model, idle) if trainer and splits_layers(trainer) else nullcontext()  # type: ignore[attr-defined]


def from_first_rank(trainer: Trainer | None, work: Callable[[], T]) -> T:
    """All ranks do `work`. Where layers are split only the first has weights, so all take its result or its refusal."""
    if trainer is None or not splits_layers(trainer):
        return work()
    try:
        own: T | UserError = work()
    except UserError as error:
        own = error
    for outcome in (first := trainer.strategy.broadcast(own), own):
        if isinstance(outcome, UserError):
            raise outcome
    return cast(T, first)


def allow_idle_weights(trainer: Trainer) -> None:
    """DDP waits for every weight's gradient, unless it is told that some may get none."""
    if isinstance(trainer.strategy, DDPStrategy) and not isinstance(trainer.strategy, Sharded):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def require_supported(trainer: Trainer) -> None:
    stock = FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy
    if isinstance(trainer.strategy, stock) and not isinstance(trainer.strategy, Sharded):
        overlay, name = (
            ("deepspeed", "DeepSpeed") if isinstance(trainer.strategy, DeepSpeedStrategy) else ("fsdp", "FSDP2")
        )
        raise UserError(
            f"{type(trainer.strategy).__name__} cannot run a model between steps or save it as one file. "
            f"Use `--config {overlay}`, or selftaught.strategies.{name} in a script."
        )
