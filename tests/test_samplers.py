import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.language import Curiosity, LearningProgress, Proportional, Uniform
from selftaught.language.curiosity import Profile
from selftaught.sampling.base import Topic

ROWS, CONTEXT = 16, 128


def started(sampler, levels=(1, 1, 1), sizes=None):
    sizes = sizes or [10**9] * len(levels)
    sampler.start([Topic(f"t{i}", *facts) for i, facts in enumerate(zip(levels, sizes, strict=True))], CONTEXT)
    sampler.begin_run()
    return sampler


def run(sampler, steps, losses_at, first=0):
    """`losses_at` gives every topic's loss from the rows drawn so far. Returns each step's topics."""
    drawn = []
    for step in range(first, first + steps):
        if sampler.probe_tokens_wanted():
            sampler.observe_probe(losses_at(sampler.rows))
        drawn.append(sampler.draw(ROWS, np.random.default_rng(step)))
        sampler.observe(drawn[-1], losses_at(sampler.rows)[drawn[-1]])
    return np.array(drawn)


def falling(rows):
    return 1 + 5 * (rows + 10.0) ** -0.3


def test_uniform_and_proportional():
    assert started(Uniform(), sizes=[1, 2, 5]).weights() == pytest.approx([1 / 3] * 3)
    sampler = started(Proportional(), sizes=[100, 200, 500])
    assert np.bincount(sampler.draw(ROWS, np.random.default_rng(0))).tolist() == [2, 4, 10]


@pytest.mark.parametrize("make", [Uniform, LearningProgress, lambda: Curiosity(steps_per_visit=3)])
@given(pause=st.integers(0, 79))
def test_a_restored_sampler_draws_what_the_original_would(make, pause):
    sampler, restored = started(make(), levels=[1] * 7), started(make(), levels=[1] * 7)
    run(sampler, pause, falling)
    restored.load_state_dict(sampler.state_dict())
    assert np.array_equal(run(sampler, 80 - pause, falling, pause), run(restored, 80 - pause, falling, pause))
    assert np.array_equal(sampler.weights(), restored.weights())


def test_learning_progress_leaves_noise_however_high_its_loss():
    sampler, rng = started(LearningProgress()), np.random.default_rng(0)
    drawn = run(sampler, 400, lambda rows: np.array([*falling(rows[:2]), 7 + rng.normal(0, 0.005)]))
    assert (drawn[200:] == 2).mean() < 0.05
    assert sampler.weights()[0] == pytest.approx(sampler.weights()[1], rel=0.2)
    assert sampler.weights()[2] > 0
    assert all(len(set(topics)) > 1 for topics in drawn)


def test_learning_progress_leaves_a_topic_that_it_has_read_many_times():
    sampler = started(LearningProgress(), sizes=[10**9, 10**9, 1000])
    drawn = run(sampler, 400, lambda rows: np.full(3, falling(rows.sum())))
    assert (drawn == 2).mean() < 0.04


def test_probes_stay_within_their_budget():
    sampler, probes = started(LearningProgress(probe_budget=0.05), levels=[1] * 20), []
    original = sampler.observe_probe
    sampler.observe_probe = lambda losses: (probes.append(losses), original(losses))
    run(sampler, 600, falling)
    assert 0 < len(probes) * 20 * sampler.probe_tokens <= 0.05 * 600 * ROWS * CONTEXT


def test_a_topic_without_a_probe_is_treated_as_typical():
    sampler = started(LearningProgress())
    for scale in (1.0, 0.5):
        sampler.observe_probe(np.array([4 * scale, 4 * scale, np.nan]))
    assert sampler.weights() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("profile", "within_reach", "hours", "expected"),
    [
        (Profile(), True, 0, 0.6 * 0.5),
        (Profile([3.0, 3.0], 2), False, 12, 0.46 * 0.5 * (1 + 0.5 * math.log(2)) / 1.16),
        (Profile([1.5] * 6, 6), True, 0, 1 / 1.48),
        (Profile([2.3] * 6, 6), False, 0, math.exp(-0.5) * 0.3 / 1.48),
        (Profile([1.0] * 10, 10), True, 0, 0.1 / 1.8),
        (Profile([9, 8, 7, 6, 6, 6], 6), True, 0, 0.2 * 1.3 / 1.48),
        (Profile([6, 6, 6, 7, 8, 9], 6), True, 0, 0.2 * 0.8 / 1.48),
    ],
)
def test_curiosity_scores(profile, within_reach, hours, expected):
    assert profile.score(within_reach, hours) == pytest.approx(expected)


def test_curiosity_visits_one_topic_at_a_time_and_rests_the_last_five():
    sampler = started(Curiosity(steps_per_visit=4), levels=[1] * 8)
    assert sampler.choices() == pytest.approx([1 / 3] * 3 + [0] * 5)
    visits = run(sampler, 200, falling).reshape(50, -1)
    assert (visits == visits[:, :1]).all()
    assert all(len(set(visits[start : start + 6, 0])) == 6 for start in range(45))


def test_mastery_raises_the_level_and_an_empty_level_blocks_it():
    sampler = started(Curiosity(steps_per_visit=1), levels=[1, 1, 2, 4])
    run(sampler, 100, lambda rows: np.array([1.0, 2.0, 2.0, 2.0]))
    assert sampler.statistics() == {"level": 1, "mastered": 1, "masteries": 1}
    run(sampler, 300, lambda rows: np.array([1.0, 1.0, 2.0, 2.0]))
    assert sampler.statistics() == {"level": 2, "mastered": 2, "masteries": 2}
    run(sampler, 600, lambda rows: np.ones(4))
    assert sampler.statistics() == {"level": 3, "mastered": 4, "masteries": 4}
    run(sampler, 600, lambda rows: np.full(4, 2.0))
    assert sampler.statistics() == {"level": 3, "mastered": 0, "masteries": 4}


def test_curiosity_starts_from_the_originals_state_file():
    topics = {
        "t0": {"historial_loss": [1.0] * 5, "n_sesiones": 10, "dominado": True, "ultima_vez": 1.7e9},
        "t1": {"historial_loss": [1.5] * 6, "n_sesiones": 6, "dominado": False, "ultima_vez": 1.7e9 - 12 * 3600},
        "gone": {"n_sesiones": 1},
    }
    state = {"nivel_actual": 2, "temas_dominados": 3, "cola_reciente": ["t0"], "temas": topics}
    Path("motor_v3.json").write_text(json.dumps(state), encoding="utf-8-sig")
    sampler = started(Curiosity(start_from="motor_v3.json"))
    assert sampler.statistics() == {"level": 2, "mastered": 1, "masteries": 3}
    assert sampler.scores() == pytest.approx([0.1 / 1.8, (1 + 0.5 * math.log(2)) / 1.48, 0.3])
    assert sampler.choices()[0] == 0
    Path("motor_v3.json").write_text("[]")
    with pytest.raises(UserError, match=r"not a motor_v3\.json"):
        started(Curiosity(start_from="motor_v3.json"))
