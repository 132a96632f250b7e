"""The half of `Curriculum` that turns a corpus into topics of tokens, and knows whether it is still the run's own."""

import logging
from abc import abstractmethod
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from selftaught.datamodules.ancestry import Ancestry
from selftaught.datamodules.experience import Experience
from selftaught.errors import UserError, listed, require_at_least
from selftaught.files.aside import set_aside
from selftaught.files.storage import write_atomically
from selftaught.language.batches import Reader
from selftaught.language.clusters import clusters_of
from selftaught.language.corpus import Corpus
from selftaught.language.documents import Fields
from selftaught.language.holdout import Holdout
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
from selftaught.run import checkpoints
from selftaught.sampling.base import Topic

_NOTES_SHOWN = 20

log = logging.getLogger(__name__)


class Texts(Experience):
    RUN_FILES = ("tokenizer", "skipped.txt")
    """What it writes in a run directory."""

    tokenizer: Tokenizer
    surveyed: Corpus

    def __init__(
        self,
        total_steps: int | None,
        corpus: Any,
        fields: Fields,
        clusters: int | None,
        holdout: Holdout,
        tokenizer: str | None,
        vocab_size: int,
        retrain_tokenizer: bool,
    ) -> None:
        super().__init__(total_steps)
        require_at_least(MIN_VOCAB_SIZE, vocab_size=vocab_size)
        require_at_least(2, clusters=clusters)
        if not str(corpus):
            raise UserError("corpus is empty. Give a folder or a file.")
        self.corpus = corpus
        self.fields = fields
        self.clusters = clusters
        self.holdout = holdout
        self.tokenizer_name = None if tokenizer is None else str(tokenizer)
        self.vocab_size = vocab_size
        self.retrain_tokenizer = retrain_tokenizer
        self.streams: dict[str, Streams] = {}

    @abstractmethod
    def _begin(self, topics: list[Topic]) -> None:
        """Runs once, when the topics are known."""

    # Preparing

    def prepare_data(self) -> None:
        """Read and tokenise whatever the cache lacks."""
        trainer = self.attached
        resuming = self.has_checkpoint and not hasattr(self, "tokenizer")
        if resuming and self.run_dir and (kept := _tokenizer_of(self.run_dir)):
            self.tokenizer = kept
        if self.streams or (trainer.state.fn == "predict" and hasattr(self, "tokenizer")):
            return
        corpus = Corpus(self.corpus, self.holdout, fields=self.fields)
        if not hasattr(self, "tokenizer"):
            self.tokenizer = self._choose_tokenizer(corpus)
        if self.clusters:
            labeller = clusters_of(corpus, self.clusters, self.run_dir, trainer.is_global_zero)
            corpus = Corpus(self.corpus, self.holdout, fields=self.fields, labeller=labeller)
        self.surveyed = corpus
        topics, notes = [], list(corpus.notes)
        for topic, streams in zip(corpus.topics, corpus.streams(self.tokenizer), strict=True):
            if len(streams.train) < 2:
                notes.append(f"topic {topic.name!r}: skipped, it has under two tokens to train on")
            else:
                topics.append((topic, streams))
        if not topics:
            raise UserError(f"{corpus.root} holds too little text to train on.")
        offered = [Topic(topic.name, topic.level, len(streams.train)) for topic, streams in topics]
        self._begin(offered)
        self.streams = {topic.name: streams for topic, streams in topics}
        self._fingerprints = {topic.name: topic.fingerprint for topic, _ in topics}
        self._ancestry = Ancestry([topic for topic, _ in topics], self.holdout)
        self._trace(self._starting_state())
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

    # State

    def input_digests(self) -> dict[str, str]:
        return {f"topic {name}": fingerprint for name, fingerprint in self._fingerprints.items()}

    def shared_state(self) -> dict[str, Any]:
        return {"library": self._fingerprints, "holdout": astuple(self.holdout), **self._ancestry.state()}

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


def _tokenizer_of(run_dir: Path) -> Tokenizer | None:
    """A run's own. A branch holds it in its checkpoint alone, and a user's module in the folder alone."""
    for path in checkpoints.CheckpointFolder(run_dir).candidates():
        with suppress(UserError, KeyError):
            return tokenizer_from_files(checkpoints.load(path)["language"]["tokenizer"])
    return saved_tokenizer(run_dir / "tokenizer")
