"""The game, against recorded moves, published statistics and a plain re-statement of its rules."""

import gzip
import itertools
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.blockblast import Afterstate, Convolutional, engine
from selftaught.blockblast.dealers import DEALERS
from selftaught.blockblast.moves import expand
from selftaught.blockblast.search import plan
from selftaught.blockblast.shapes import BITS, FAMILIES, POOLS, dealer_table, to_bits
from selftaught.rl.spaces import to_tensors

ID = "selftaught/BlockBlast-v0"
CROWDED = ["#.#.#.#.", ".#.#.#.#"] * 4


def make(**settings):
    return gymnasium.make(ID, **settings).unwrapped


def random_actions(envs, rng):
    masks = envs.action_masks()
    return (rng.random(masks.shape) * masks).argmax(axis=1)


def drawn(board):
    return ["".join(".#"[cell] for cell in row) for row in board[0]]


def visited(count, steps, **settings):
    envs, rng = gymnasium.make_vec(ID, count, shape_pool="all", **settings), np.random.default_rng(0)
    seen, _ = envs.reset(seed=0)
    for _ in range(steps):
        seen = envs.step(random_actions(envs, rng))[0]
    return envs, seen, engine.positions(seen["board"], seen["hand"], seen["available"])


def can_finish(position, size, inside):
    children = expand(position[None], size, inside)[0]
    return not position[1:].any() or any(can_finish(child, size, inside) for child in children)


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("dealer", DEALERS)
def test_gymnasium_accepts_it(size, dealer):
    env = make(board_size=size, hand_generator=dealer, render_mode="rgb_array")
    check_env(env)
    assert env.action_space.n == 3 * size**2


def test_the_shapes_and_pools_are_the_originals(public_data):
    reference = json.loads((public_data / "blockblast_shapes.json").read_text())
    assert {name: to_bits(rows) for name, rows in reference["shapes"].items()} == BITS
    assert {name: {s.name for s in pool} for name, pool in POOLS.items()} == {
        k: set(v) for k, v in reference["pools"].items()
    }
    for pool, shapes in POOLS.items():
        preferences = reference["preference"] | reference["preference_overrides"].get(pool, {})
        for shape, row in zip(shapes, dealer_table(pool, [1, 1, 1]), strict=True):
            assert shape.name in reference["size"][("small", "medium", "large")[shape.size]]
            assert (
                shape.name in reference["complexity"][("simple", "medium", "hard")[FAMILIES[shape.family].complexity]]
            )
            assert row[3:].tolist() == preferences[shape.name]


def test_recorded_moves_of_the_original(public_data):
    with gzip.open(public_data / "blockblast_transitions.jsonl.gz", "rt") as file:
        moves = [json.loads(line) for line in file]
    assert len(moves) == 600
    for move in moves:
        settings = {"rewards": move["rewards"], "hole_penalty": move["hole_penalty"], "hand_generator": "random"}
        env = make(board_size=len(move["board"]), **settings)
        env.reset(seed=0, options={key: move[key] for key in ("board", "hand", "available", "stages")})
        assert np.flatnonzero(env.action_masks()).tolist() == move["legal"]
        seen, reward, terminated, _, info = env.step(move["action"])
        assert drawn(seen["board"]) == move["next_board"]
        assert len(info["anim_rows"] + info["anim_cols"]) == move["lines"]
        assert terminated == move["terminated"]  # after a deal, that also rests on the hand that this seed gives
        assert reward == pytest.approx(move["reward"], abs=1e-4)


@pytest.mark.parametrize(
    ("pool", "dealer", "mean", "error"),
    [
        ("mini", "solvable", 7.50, 0.18),
        ("all", "solvable", 4.83, 0.11),
        ("all", "random", 3.29, 0.05),
        ("all", "playable", 3.25, 0.05),
        ("all", "adaptive_playable", 7.82, 0.16),
    ],
)
def test_random_play_lasts_as_long_as_in_the_original(pool, dealer, mean, error):
    envs, rng = gymnasium.make_vec(ID, 3000, shape_pool=pool, hand_generator=dealer), np.random.default_rng(0)
    envs.reset(seed=0)
    stages = np.full(3000, -1)
    while (stages < 0).any():
        _, _, ended, _, info = envs.step(random_actions(envs, rng))
        stages = np.where(ended & (stages < 0), info.get("game/stages", 0), stages)
    assert stages.mean() == pytest.approx(mean, abs=3 * error)


@given(st.integers(0, 2**32), st.sampled_from([4, 8]), st.sampled_from(sorted(POOLS)), st.sampled_from(DEALERS))
def test_a_game_follows_the_rules_alone_and_in_a_batch(seed, size, pool, dealer):
    settings = {"board_size": size, "shape_pool": pool, "hand_generator": dealer, "hole_penalty": True}
    env, batch, rng = make(**settings), gymnasium.make_vec(ID, 1, **settings), np.random.default_rng(seed)
    (seen, _), _ = env.reset(seed=seed), batch.reset(seed=seed)
    for _ in range(12):
        results = {}
        for slot, row, column in itertools.product(np.flatnonzero(seen["available"]), range(size), range(size)):
            board = np.pad(seen["board"][0], (0, 2), constant_values=1)
            board[row : row + 3, column : column + 3] += seen["hand"][slot]
            if board.max() == 1:
                board = board[:size, :size]
                results[(slot * size + row) * size + column] = board * ~(board.all(0) | board.all(1)[:, None])
        assert (
            np.flatnonzero(env.action_masks()).tolist()
            == np.flatnonzero(seen["valid_actions"]).tolist()
            == list(results)
        )
        action = rng.choice(list(results))
        seen, reward, ended, truncated, info = env.step(action)
        assert np.array_equal(seen["board"][0], results[action])
        assert (ended, truncated) == (not seen["valid_actions"].any(), False)
        assert reward == pytest.approx(sum(value for key, value in info.items() if key.startswith("reward/")))
        assert ("game/stages" in info) == ended
        other, rewards, _, _, infos = batch.step([action])
        assert rewards[0] == reward
        assert all(infos[key][0] == value for key, value in info.items() if "/" in key)
        if ended:
            assert all(np.array_equal(infos["final_obs"][0][key], seen[key]) for key in seen)
            seen, _ = env.reset()
        assert all(np.array_equal(other[key][0], seen[key]) for key in seen)


@pytest.mark.parametrize("action", [0, 7, 64, -1, 192, 10**9])
def test_an_illegal_action_changes_nothing(action):
    env = make()
    env.reset(seed=0, options={"board": ["#......."] + ["." * 8] * 7, "hand": ["bar3_h"] * 3, "available": [1, 0, 1]})
    before = env.state_dict()
    assert env.step(action)[1:4] == (0, False, False)
    assert env.state_dict() == before


@pytest.mark.parametrize(
    ("dealer", "stages"), [("random", 1), ("playable", 0), ("adaptive_playable", 0), ("solvable", 0)]
)
def test_only_the_random_dealer_deals_a_dead_hand(dealer, stages):
    env = make(shape_pool="large", hand_generator=dealer)
    env.reset(seed=0, options={"board": CROWDED, "hand": ["dot"] * 3, "available": [1, 0, 0]})
    seen, _, ended, _, info = env.step(1)
    assert (ended, info["game/stages"], seen["available"].sum()) == (True, stages, 3 * stages)
    assert info["reward/game_over"] == -200 * (1 + 3 / (stages + 1))


def test_a_solvable_hand_can_be_played_out():
    envs, seen, positions = visited(200, 12, hand_generator="solvable")
    fresh = positions[seen["available"].all(axis=1)]
    assert len(fresh) > 50
    assert all(can_finish(position, 8, envs.games.rules.inside) for position in fresh)


def test_fixed_seeds_are_cycled_through_and_the_list_comes_first():
    def hands(env, seed):
        return [env.reset(seed=seed if not game else None)[0]["hand"].tobytes() for game in range(6)]

    listed = hands(make(fixed_game_seeds=[7, 8, 9], fixed_game_seed=1, fixed_game_seed_count=2), 10_000)
    assert listed[:3] == listed[3:] == hands(make(fixed_game_seed=7, fixed_game_seed_count=3), 10_000)[:3]
    assert len(set(listed)) == 3
    assert hands(make(fixed_game_seed=8), 123) == [listed[1]] * 6
    assert len(set(hands(make(), 123))) == 6


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"board_size": 6}, None, "board_size"),
        ({"shape_pool": "mimi"}, None, "Did you mean mini"),
        ({"rewards": {"gameover": 1}}, None, "Did you mean game_over"),
        ({"rewards": {"scale": "much"}}, None, "rewards.scale"),
        ({}, {"board": ["...."] * 4}, "8 rows"),
        ({}, {"hand": ["dot", "dot", "blob"]}, "blob"),
    ],
)
def test_bad_settings_are_named(settings, options, message):
    with pytest.raises(UserError, match=message):
        make(**settings).reset(options=options)


@pytest.mark.parametrize(("kind", "count"), [("base", 1_090_848), ("v2", 3_666_704), ("actionaware", 4_857_816)])
def test_the_originals_networks(kind, count):
    envs, seen, _ = visited(2, 2)
    network = Convolutional(kind).build(envs.single_observation_space, envs.single_action_space)
    assert sum(weight.numel() for weight in network.features_extractor.parameters()) == count
    logits, values = network(to_tensors(seen))
    assert (logits.shape, values.shape) == ((2, 192), (2,))


@pytest.mark.parametrize("size", [4, 8])
def test_afterstates_are_what_the_moves_leave(size):
    envs, _, positions = visited(20, 7, board_size=size)
    children, parents, actions = expand(positions, size, envs.games.rules.inside)
    assert np.array_equal(np.nonzero(envs.action_masks()), [parents, actions])
    games = envs.games.words[parents]
    engine.step(games, actions, envs.games.rules)
    assert np.array_equal(games[:, engine.BOARD], children[:, 0])


def test_a_wide_search_is_exhaustive_and_a_narrow_one_still_survives():
    envs, _, positions = visited(300, 12, hand_generator="random")
    inside = envs.games.rules.inside

    def score(positions):
        return (positions[:, 0] % np.uint64(1_000_003)).astype(np.float32)

    def best(positions):
        while len(positions) and positions[0, 1:].any():
            positions = expand(positions, 8, inside)[0]
        return score(positions).max(initial=-1)

    wide, narrow = plan(positions[:20], 8, score, 5000), plan(positions, 8, score, 1)
    assert 0 < (narrow < 0).sum() < 300
    for index, position in enumerate(positions):
        children, _, actions = expand(position[None], 8, inside)
        assert (narrow[index] >= 0) == can_finish(position, 8, inside)
        assert narrow[index] < 0 or can_finish(children[actions == narrow[index]][0], 8, inside)
        if index < 20:
            assert best(children[actions == wide[index]]) == best(position[None])


def test_the_search_cannot_see_future_deals():
    position = {"board": ["####...."] * 3 + ["." * 8] * 5, "hand": ["square3", "tee_up", "bar3_h"]}
    env = make(hand_generator="random")
    network = Afterstate(lookahead=True, search_width=4, search_finalists=3).build(
        env.observation_space, env.action_space
    )
    plays, next_hands = set(), set()
    for seed in range(4):
        seen, moves = env.reset(seed=seed, options=position)[0], []
        for _ in range(3):
            logits = network.playing({key: torch.tensor(value)[None] for key, value in seen.items()})[0]
            moves.append(int(logits.masked_fill(torch.tensor(env.action_masks() == 0), -1e9).argmax()))
            seen = env.step(moves[-1])[0]
        plays.add(tuple(moves))
        next_hands.add(seen["hand"].tobytes())
    assert (len(plays), len(next_hands)) == (1, 4)
