"""Hands a replay buffer on from one run to the next, or says why it stays behind."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from selftaught.datamodules.experience import CHECKPOINT_KEY
from selftaught.errors import UserError
from selftaught.language.batches import Reader
from selftaught.language.replay_base import Replay
from selftaught.language.reservoir import ReservoirReplay
from selftaught.run import checkpoints


def starting_rank_state(trainer: Trainer) -> dict[str, Any] | None:
    """This rank's state in the run that `init_from` names, if any. Further ranks take that run's in turn."""
    module = trainer.lightning_module
    if not isinstance(module, Reader) or not (start := getattr(module, "init_from", None)):
        return None
    ranks: list[dict[str, Any]] = [{}]
    with suppress(UserError, KeyError, TypeError):  # weights that no run of ours wrote
        ranks = checkpoints.load(checkpoints.locate(start))[CHECKPOINT_KEY]["ranks"]
    return ranks[trainer.global_rank % len(ranks)]


def obstacle(replay: Replay, rank_state: dict[str, Any], context: int) -> str | None:
    """Why `replay` cannot take over the buffer in `rank_state`, as what the earlier run did."""
    if (state := rank_state.get("replay")) is None:
        return "kept no replay buffer"
    if (is_reservoir := isinstance(replay, ReservoirReplay)) != (state.keys() >= {"rows", "seen"}):
        return "kept another kind of replay buffer"
    rows = state["rows"] if is_reservoir else [memory["tokens"] for memory in state.get("memories", [])]
    return "had another context" if len(rows) and len(rows[0]) != context + 1 else None
