"""A library of topics, served in the mix that a sampler chooses from the model's own losses."""

import logging
from collections import deque
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selftaught.datamodules.ancestry import Ancestry
from selftaught.datamodules.experience import Experience, Once
from selftaught.datamodules.feedback import how_to_feed_back, one_loss_each
from selftaught.errors import UserError, listed, require_at_least
from selftaught.files.aside import set_aside
from selftaught.files.storage import write_atomically
from selftaught.language.batches import IGNORED, HeldOutBatches, Reader, TextBatch
from selftaught.language.corpus import Corpus
from selftaught.language.holdout import Holdout
from selftaught.language.library import STANDARD_LIBRARY
from selftaught.language.replay import ParetoReplay
from selftaught.language.streams import Streams
from selftaught.language.tokenizer import (
    Tokenizer,
    load_tokenizer,
    require_same_tokenizer,
    saved_tokenizer,
    tokenizer_from_files,
)
from selftaught.language.tokenizer_training import MIN_VOCAB_SIZE, TRAINERS
from selftaught.machine.console import printable
from selftaught.run import checkpoints, loop
from selftaught.run.exhibits import Exhibit, Table
from selftaught.sampling import LearningProgress, Sampler
from selftaught.sampling.base import Topic
from selftaught.sampling.steering import Steering

_NOTES_SHOWN = 20

log = logging.getLogger(__name__)


class Curriculum(Experience):
    """Packs a library's documents into full rows, and lets each row's loss steer the topics and the replay to come.

    Args:
        corpus: A folder with an `indice.json` or `index.json`; a folder whose subfolders and files are the topics; one
            file; or `python-stdlib`, the source of the Python that is running.
        tokenizer: `bpe` or `characters`, trained on the library; a SentencePiece `.model`; a run directory; or a
            Hugging Face name or folder. Null takes the model's own if it has one, and otherwise `bpe`.
        vocab_size: The most tokens in a trained tokenizer.
        retrain_tokenizer: Train a new tokenizer after any change to the library, and tokenise all of it again.
        context: Tokens in a row.
        batch_size: Rows in a batch, on each rank.
        total_steps: Optimiser steps in the whole run, and the horizon of the learning rate. Null never ends.
        sampler: `LearningProgress` (the default), `Uniform`, `Proportional`, `Fixed`, `Curiosity`, or your own.
        replay: A `ParetoReplay`, or null for none.
        validation_fraction: The share of each topic held out for validation and the sampler's probes.
        test_fraction: The share of each topic held out for `test`.
        validation_tokens: The most tokens of each topic that a validation scores. Null scores all.
        test_tokens: The most tokens of each topic that `test` scores. Null scores all.
        accept_changes: Resume, this once, although the library's text has changed.
        prompt: The text that `predict` continues. Empty starts a new document.
    """

    BATCH = TextBatch
    CHANGEABLE = ("corpus", "validation_tokens", "test_tokens", "accept_changes", "prompt")
    """Settings that may differ when a run resumes. The library may move, because its text is compared."""
    PATHS = ("corpus", "tokenizer", "sampler.start_from")
    """Settings that a run's config stores as absolute paths, where they name something on disk."""
    INHERITED = ("tokenizer", "vocab_size", "retrain_tokenizer")
    """Settings that a branch cannot change."""
    RUN_FILES = ("tokenizer", "skipped.txt")
    """What it writes in a run directory."""
    LATE_METRICS = ("topic_loss/",)
    _BATCH_SIZES = ("batch_size", "context")

    tokenizer: Tokenizer

    def __init__(
        self,
        corpus: str = STANDARD_LIBRARY,
        tokenizer: str | None = None,
        vocab_size: int = 2048,
        retrain_tokenizer: bool = False,
        context: int = 128,
        batch_size: int = 16,
        total_steps: int | None = 1000,
        sampler: Sampler | None = None,
        replay: ParetoReplay | None = None,
        validation_fraction: float = 0.02,
        test_fraction: float = 0.02,
        validation_tokens: int | None = 1024,
        test_tokens: int | None = None,
        accept_changes: bool = False,
        prompt: str = "",
    ) -> None:
        super().__init__(total_steps)
        require_at_least(MIN_VOCAB_SIZE, vocab_size=vocab_size)
        require_at_least(1, context=context, batch_size=batch_size)
        require_at_least(1, validation_tokens=validation_tokens, test_tokens=test_tokens)
        if not str(corpus):
            raise UserError("corpus is empty. Give a folder or a file.")
        self.corpus = corpus
        self.tokenizer_name = None if tokenizer is None else str(tokenizer)
        self.vocab_size = vocab_size
        self.retrain_tokenizer = retrain_tokenizer
        self.context = context
        self.batch_size = batch_size
        self.sampler = sampler or LearningProgress()
        self.replay = replay
        self.holdout = Holdout(validation_fraction, test_fraction)
        self.validation_tokens = validation_tokens
        self.test_tokens = test_tokens
        self.accept_changes = accept_changes
        self.prompt = prompt
        self.streams: dict[str, Streams] = {}
        self._recent_losses: deque[float] = deque(maxlen=100)
        self._probed_tokens = 0

    @property
    def sampler(self) -> Sampler:
        return self._steering.sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        self._steering = Steering(sampler, type(self).__name__, "losses")

    # Preparing

    def prepare_data(self) -> None:
        """Read and tokenise whatever the cache lacks."""
        trainer = self.attached
        resuming = self.has_checkpoint and not hasattr(self, "tokenizer")
        if resuming and self.run_dir and (kept := _tokenizer_of(self.run_dir)):
            self.tokenizer = kept
        if self.streams or (trainer.state.fn == "predict" and hasattr(self, "tokenizer")):
            return
        corpus = Corpus(self.corpus, self.holdout)
        if not hasattr(self, "tokenizer"):
            self.tokenizer = self._choose_tokenizer(corpus)
        topics, notes = [], list(corpus.notes)
        for topic, streams in zip(corpus.topics, corpus.streams(self.tokenizer), strict=True):
            if len(streams.train) < 2:
                notes.append(f"topic {topic.name!r}: skipped, it has under two tokens to train on")
            else:
                topics.append((topic, streams))
        if not topics:
            raise UserError(f"{corpus.root} holds too little text to train on.")
        offered = [Topic(topic.name, topic.level, len(streams.train)) for topic, streams in topics]
        self._steering.start(offered, self.context, not self.has_checkpoint, trainer.is_global_zero)
        self.streams = {topic.name: streams for topic, streams in topics}
        self._fingerprints = {topic.name: topic.fingerprint for topic, _ in topics}
        self._ancestry = Ancestry([topic for topic, _ in topics], self.holdout)
        self._trace(self._starting_state())
        self._windows = np.zeros(len(topics), np.int64)
        if trainer.is_global_zero:
            self._report(corpus.root, notes)

    def _trace(self, state: dict[str, Any]) -> None:
        if "library" in state:
            self._ancestry.load(state)
            if self.attached.is_global_zero:
                self._ancestry.report()

    def _choose_tokenizer(self, corpus: Corpus) -> Tokenizer:
        module = self.attached.lightning_module
        own = module.own_tokenizer() if isinstance(module, Reader) else None
        if own and self.tokenizer_name is None:
            return own
        name = self.tokenizer_name or "bpe"
        if name in TRAINERS:
            chosen = corpus.trained_tokenizer(name, self.vocab_size, self.retrain_tokenizer)
        else:
            chosen = load_tokenizer(name)
        if own:
            require_same_tokenizer(chosen, own, "the model")
        return chosen

    def _report(self, root: Path, notes: list[str]) -> None:
        for note in notes[:_NOTES_SHOWN]:
            log.warning("%s", printable(note))
        if len(notes) > _NOTES_SHOWN:
            where = f" All are in {self.run_dir / 'skipped.txt'}." if self.run_dir else ""
            log.warning("... and %d more.%s", len(notes) - _NOTES_SHOWN, where)
        self._notes = notes
        train, validation, test = (sum(map(len, part)) for part in zip(*self.streams.values(), strict=True))
        log.info(
            "%s: %s",
            printable(str(root)),
            f"{len(self.streams):,} topic{'s' * (len(self.streams) > 1)}; {train:,} training, {validation:,} "
            f"validation and {test:,} test tokens; a vocabulary of {self.tokenizer.vocab_size:,}.",
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.prepare_data()
        if stage == "fit" and not self._held_out("validation", None):
            self.skip_validation()
        if stage == "fit" and self.run_dir and self.attached.is_global_zero:
            self._save_tokenizer(self.run_dir / "tokenizer")
            if self._notes:
                write_atomically(self.run_dir / "skipped.txt", "".join(f"{printable(note)}\n" for note in self._notes))

    def _save_tokenizer(self, folder: Path) -> None:
        with suppress(UserError):
            if (kept := saved_tokenizer(folder)) and kept.files == self.tokenizer.files:
                return
        if folder.exists():
            log.warning("%s is not this run's tokenizer, and is kept as %s.", folder, set_aside(folder))
        self.tokenizer.save(folder)

    @property
    def topic_names(self) -> list[str]:
        return list(self.streams)

    @property
    def consumed(self) -> dict[str, int]:
        return {"tokens": self._handed_out}

    # Training

    def next_batch(self, rng: np.random.Generator) -> TextBatch:
        trainer = self.attached
        if self.starts_step:
            self._plan_step()
        place = (self.cursor % trainer.accumulate_grad_batches, trainer.global_rank)
        if self._replaying and self.replay:
            self._slots = self.replay.sample(self.batch_size, rng)
            self._rows = np.stack([self.replay.memories[slot].tokens for slot in self._slots])
        else:
            streams = list(self.streams.values())
            self._rows = np.stack(
                [
                    streams[topic].train.shuffled_window(number, self.context, (self.seed, topic))
                    for topic, number in zip(self._topics[place].tolist(), self._numbers[place].tolist(), strict=True)
                ]
            )
        rows = self._rows
        return TextBatch(torch.tensor(rows[:, :-1]), torch.tensor(rows[:, 1:]), torch.tensor(self._topics[place]))

    def _plan_step(self) -> None:
        """Choose the rows of a whole optimiser step, the same on every rank. How it is divided then changes nothing."""
        trainer = self.attached
        shape = (trainer.accumulate_grad_batches, trainer.world_size, self.batch_size)
        self._steering.require_heard(how_to_feed_back(trainer.lightning_module))
        self._step_losses: list[torch.Tensor] = []
        self._replaying = False
        if self.replay and self.replay.is_due(self.step):
            self._replaying = bool(loop.gather(trainer, torch.tensor(len(self.replay.memories))).all())
        if self._replaying:
            self._topics = np.full(shape, -1)
            return
        if tokens := self.sampler.probe_tokens_wanted():
            self.sampler.observe_probe(self._probe(tokens))
        topics, _ = self._steering.draw(int(np.prod(shape)), self.shared_rng(), self.step)
        numbers = np.empty_like(topics)
        for row, topic in enumerate(topics):
            numbers[row] = self._windows[topic]
            self._windows[topic] += 1
        self._topics, self._numbers = topics.reshape(shape), numbers.reshape(shape)

    def _probe(self, tokens: int) -> np.ndarray:
        """Each topic's mean loss on fixed windows of its validation text. Ranks share the work."""
        module = self.attached.lightning_module
        if not isinstance(module, Reader):
            raise UserError(f"{type(self.sampler).__name__} needs a module with `score`, such as LanguageModel.")
        totals = torch.zeros(2, len(self.streams))
        for batch in self._held_out("validation", tokens):
            scored = (batch.targets != IGNORED).sum(1).float()
            totals.index_add_(1, batch.topics, torch.stack([module.score(batch).float().cpu(), scored]))
        sums, counts = loop.gather(self.attached, totals).sum(0).double()
        self._probed_tokens += int(counts.sum())
        return (sums / counts).numpy()

    def feed_back(self, losses: torch.Tensor) -> None:
        trainer = self.attached
        losses = one_loss_each(losses, self.batch_size, "feed_back was given")
        self._step_losses.append(losses)
        if self.replay and losses.isfinite().all():
            for row, loss in enumerate(losses.tolist()):
                if self._replaying:
                    self.replay.refresh(self._slots[row], loss)
                else:
                    self.replay.offer(self._rows[row], loss, self.tokenizer.decode)
        if not self.starts_step:
            return
        everyone = loop.gather(trainer, torch.stack(self._step_losses)).transpose(0, 1).double().numpy()
        fresh = self._topics >= 0
        self._steering.observe(self._topics[fresh], everyone[fresh])
        self._recent_losses.append(float(everyone.mean()))
        if loop.metrics_are_due(trainer):
            loop.log_row(trainer, self._statistics())

    def _statistics(self) -> dict[str, float]:
        return {
            "train/tokens": self.consumed["tokens"],
            "train/loss_last_100": float(np.mean(self._recent_losses)),
            "curriculum/probe_tokens": self._probed_tokens,
            **{f"curriculum/{name}": value for name, value in self.sampler.statistics().items()},
            **self._steering.metrics(),
            **{f"replay/{name}": value for name, value in (self.replay.statistics() if self.replay else {}).items()},
        }

    def exhibits(self, scratch: Path) -> dict[str, Exhibit]:
        return {"topic_mixture": Table(["topic", "weight", "loss"], self._steering.table())}

    # Held-out data

    def _held_out(self, part: str, limit: int | None) -> HeldOutBatches:
        streams = [getattr(topic, part) for topic in self.streams.values()]
        trainer = self.attached
        return HeldOutBatches(streams, self.context, limit, self.batch_size, trainer.global_rank, trainer.world_size)

    def _required(self, part: str, limit: int | None) -> HeldOutBatches:
        if not len(batches := self._held_out(part, limit)):
            raise UserError(f"The library has no {part} text: it is too small, or {part}_fraction is 0.")
        return batches

    def val_dataloader(self) -> HeldOutBatches:
        return self._required("validation", self.validation_tokens)

    def test_dataloader(self) -> HeldOutBatches:
        return self._required("test", self.test_tokens)

    def predict_dataloader(self) -> Once:
        return Once(lambda: self.prompt)

    # State

    def input_digests(self) -> dict[str, str]:
        return {f"topic {name}": fingerprint for name, fingerprint in self._fingerprints.items()}

    def shared_state(self) -> dict[str, Any]:
        return {
            "library": self._fingerprints,
            "holdout": astuple(self.holdout),
            **self._ancestry.state(),
            **self._steering.state(),
            "windows": self.sampler.by_name(self._windows),
            "recent_losses": list(self._recent_losses),
            "probed_tokens": self._probed_tokens,
        }

    def _changed_inputs(self, state: dict[str, Any]) -> list[str]:
        return sorted({name for name, _ in state["library"].items() ^ self._fingerprints.items()})

    def check_shared_state(self, state: dict[str, Any]) -> None:
        if not self.streams or "library" not in state:
            return
        known = state["library"].keys() & self.streams.keys()
        if known and tuple(state["holdout"]) != astuple(self.holdout) and self._branch is None:
            raise UserError(
                "The run held out validation_fraction {} and test_fraction {}. ".format(*state["holdout"])
                + "Other values would mix held-out text with training text."
            )
        if known and self.attached.state.fn != "fit" and (changed := self._changed_inputs(state)):
            log.warning(
                "These topics have changed since training, so their scores may cover trained text: %s.", listed(changed)
            )
        self._trace(state)

    def load_shared_state(self, state: dict[str, Any]) -> None:
        changed = self._sampler_changes()
        if self._branch and self._steering.probes:
            changed += [name for name in ("context", "validation_fraction") if self._alters(f"data.{name}")]
            changed += ["corpus"] * any(
                name in state["library"] and name in self.streams for name in self._changed_inputs(state)
            )
        self._steering.load(state, changed)
        self._windows = self.sampler.in_order(state["windows"], 0)
        if (before := self._was("data.context", self.context)) != self.context:
            self._windows, self.sampler.rows = (
                each * before // self.context for each in (self._windows, self.sampler.rows)
            )
            self._note("With another context the text is cut and shuffled anew, and any replay buffer starts empty.")
        self._recent_losses = deque(state["recent_losses"], maxlen=self._recent_losses.maxlen)
        self._probed_tokens = state["probed_tokens"]

    def rank_state(self) -> dict[str, Any]:
        return {"replay": self.replay.state_dict()} if self.replay else {}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        if self.replay and "replay" in state and not self._alters("data.context"):
            self.replay.load_state_dict(state["replay"])


def _tokenizer_of(run_dir: Path) -> Tokenizer | None:
    """A run's own. A branch holds it in its checkpoint alone, and a user's module in the folder alone."""
    for path in checkpoints.CheckpointFolder(run_dir).candidates():
        with suppress(UserError, KeyError):
            return tokenizer_from_files(checkpoints.load(path)["language"]["tokenizer"])
    return saved_tokenizer(run_dir / "tokenizer")
