import math

import numpy as np
import pytest

from selftaught.language import ParetoReplay
from selftaught.language.replay import density, importance, novelty, trigrams

pytestmark = pytest.mark.quick


def offer(replay, text, loss):
    replay.offer(np.array([ord(character) for character in text]), loss, lambda ids: "".join(map(chr, ids)))


@pytest.mark.parametrize(
    ("line", "hits"),
    [
        ("class A:", 1),
        ("def f(x: int, y: str) -> bool:", 4),
        ("@cached", 1),
        ("try: raise E", 2),
        ("[x for x in y]", 1),
        ("async lambda await", 3),
        ("import subclass os; retry undef f(", 0),
    ],
)
def test_density_counts_constructs_per_line(line, hits):
    assert density(line + "\n\n" + "1\n" * 9) == hits / 8


def test_novelty():
    own = trigrams("A b c d")
    assert novelty(own, []) == 1
    assert novelty(trigrams("too short"), [own]) == 0.5
    assert novelty(own, [trigrams("a b c e"), trigrams("x y z"), trigrams("skipped")]) == round(1 - (1 / 3) / 2, 4)


def test_importance():
    assert importance(0.5, 0.8, 2.0, 250) == pytest.approx(0.175 + 0.24 + 0.1 + 0.05)
    assert importance(1, 1, 50, 5000) == 1


def test_the_buffer_keeps_the_most_important_and_refuses_blank_text():
    replay = ParetoReplay(capacity=3)
    offer(replay, " \n ", 9.0)
    assert not replay.memories
    for index, loss in enumerate([1.0, 4.0, 0.5, 3.0, 2.0, 0.1]):
        offer(replay, f"a{index} b{index} c{index}", loss)
    assert sorted(memory.loss for memory in replay.memories) == [2.0, 3.0, 4.0]


def test_sampling_follows_importance_and_a_refresh_changes_it():
    replay, rng = ParetoReplay(capacity=2), np.random.default_rng(0)
    offer(replay, "a b c", 5.0)
    offer(replay, "d e f", 5.0)
    replay.refresh(0, 0.0)
    assert replay.sample(4000, rng).mean() == pytest.approx(0.551 / (0.551 + 0.301), abs=0.02)
    offer(replay, "g h i", 1.0)
    assert [memory.loss for memory in replay.memories] == [1.0, 5.0]


def test_repeats_reach_the_top_tier():
    replay = ParetoReplay()
    for _ in range(3):
        offer(replay, "class A: pass", 2.5)
    (memory,) = replay.memories
    assert memory.importance == pytest.approx(0.7776 + 0.05 * math.log(3) + 0.05 * math.log(4))
    assert replay.statistics()["tier_3"] == 1
