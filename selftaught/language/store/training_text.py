"""Questions about the text that a corpus trains on: a sample of it, and which other documents stand in it too."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from selftaught.errors import listed
from selftaught.language.holdout import Holdout
from selftaught.language.store.entries import mapped
from selftaught.language.store.ledger import Ledger, SurveyedTopic
from selftaught.language.survey import SPLITS


def sample(ledger: Ledger, topics: Sequence[SurveyedTopic], holdout: Holdout, room: int) -> list[str]:
    """Evenly spread pieces, of `room` bytes at most. Topics share it equally, as far as they can fill it."""
    chosen: list[np.ndarray] = [np.empty((0, 2), np.int64)]
    sized = sorted(
        (topic for topic in topics if topic.splits[0].bytes), key=lambda t: (t.splits[0].bytes, t.fingerprint)
    )
    for number, topic in enumerate(sized):
        share = min(topic.splits[0].bytes, room // (len(sized) - number))
        room -= share
        chosen += _spread(topic, holdout, share)
    numbers, sizes = np.concatenate(chosen).T
    shards, texts = ledger.shards_of(numbers), [""] * len(numbers)
    order = np.argsort(shards, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1) if len(order) else ():
        if not (shard := ledger.shards[shards[places[0]]]).array:
            found = shard.texts(numbers[places] - ledger.firsts[shards[places[0]]])
            for place, text in zip(places.tolist(), found, strict=True):
                texts[place] = text.encode()[: sizes[place]].decode(errors="ignore")
    return [text for text in texts if text]


def _spread(topic: SurveyedTopic, holdout: Holdout, room: int) -> Iterator[np.ndarray]:
    """[pieces, 2]: each one's number, and how many of its bytes are taken."""
    count = len(topic.splits[0].rows)
    wanted, seen = math.ceil(count * room / topic.splits[0].bytes), 0
    for rows, cuts in holdout.cuts(topic):
        numbers, sizes = rows["number"][cuts[:, 0] > 0], cuts[cuts[:, 0] > 0, 0]
        taken = (seen + np.arange(len(sizes))) * wanted % count < wanted
        seen += len(sizes)
        numbers, sizes = numbers[taken], sizes[taken]
        sizes = np.clip(room - (np.cumsum(sizes) - sizes), 0, sizes)
        room -= int(sizes.sum())
        yield np.column_stack([numbers, sizes])[sizes > 0]


def overlaps(topics: Sequence[SurveyedTopic], holdout: Holdout, scratch: Path) -> list[str]:
    """Notes on held-out documents that are training text too, in any topic."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        for topic in topics:
            for rows, cuts in holdout.cuts(topic):
                file.write(rows["document"][rows["first"] & (cuts[:, 0] > 0)].tobytes())
        trained = mapped(file, np.uint64, file.tell() // 8)
    trained.sort()
    found: dict[int, list[str]] = {1: [], 2: []}
    for topic in (each for each in topics if each.splits[0].bytes and len(trained)):
        counts = np.zeros(len(SPLITS), np.int64)
        for rows, cuts in holdout.cuts(topic):
            held = rows["first"] & (cuts[:, 0] == 0)
            hashes, parts = rows["document"][held], 1 + (cuts[held, 1] == 0)
            np.add.at(counts, parts[trained[trained.searchsorted(hashes).clip(max=len(trained) - 1)] == hashes], 1)
        for part, names in found.items():
            names += [f"{counts[part]:,} of {topic.name}'s"] if counts[part] else []
    return [
        f"Some {SPLITS[part]} documents also stand in the training text, so scores are too good: {listed(names)}."
        for part, names in found.items()
        if names
    ]


def share_among(others: Sequence[SurveyedTopic], topics: Sequence[SurveyedTopic], holdout: Holdout) -> float:
    """The share of the bytes of `others`, which must be few, whose documents are training text of `topics`."""
    theirs = np.concatenate([rows for topic in others for split in topic.splits for rows in split.chunks()])
    keys, which = np.unique(theirs["key"], return_inverse=True)
    seen = np.zeros(len(keys), bool)
    for topic in topics:
        for rows, cuts in holdout.cuts(topic):
            own = rows["key"][cuts[:, 0] > 0]
            places = keys.searchsorted(own).clip(max=len(keys) - 1)
            seen[places[keys[places] == own]] = True
    return float(theirs["bytes"][seen[which]].sum() / theirs["bytes"].sum())
