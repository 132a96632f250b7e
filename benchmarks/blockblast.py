"""How long trained Block Blast players last, beside random play, a hand-made player and an untrained search.

    python benchmarks/blockblast.py

Each recipe is trained from a random start on each seed, by the real command, whose whole time is reported. Every player
gets the same 100 test games, capped at 5,000 moves (1,666 stages). `--workers` one-thread jobs run at a time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import spread
from numba import njit

from selftaught.blockblast import engine
from selftaught.blockblast.bitboard import (
    FIRST_COLUMN,
    FIRST_ROW,
    contact,
    count,
    full_lines,
    inside_of,
    places,
    regions,
    up,
)
from selftaught.blockblast.moves import expand
from selftaught.rl.environments import Batched, View
from selftaught.rl.evaluation import TEST_SEED, Player, play_episodes
from selftaught.rl.recipe import EnvRecipe

GAMES, CAP = 100, 5000
DEALERS = {"blockblast": "adaptive_playable", "blockblast-search": "random"}
SEARCH = {
    "blockblast": ["--model.network.search_width=12", "--model.network.search_finalists=4"],
    "blockblast-search": [],
}
INSIDE = inside_of(8)


@njit
def hand_made_scores(positions, children, parents, actions):
    """The original's one-move heuristic."""
    scores = np.empty(len(children))
    for move in range(len(children)):
        before, board = positions[parents[move], 0], children[move, 0]
        piece = up(positions[parents[move], 1 + actions[move] // 64], actions[move] % 64)
        touching, outer = contact(piece, before, INSIDE)
        rows, columns = full_lines(before | piece, INSIDE)
        lines, ratio, moves, left, fill = count(rows) + count(columns), touching / outer, 0, 0, 0.0
        for other in children[move, 1:]:
            if other:
                moves, left = moves + count(places(~board, other)), left + 1
        for line in range(8):
            fill += (count(board & up(FIRST_ROW, 8 * line)) / 8) ** 3 + (count(board & up(FIRST_COLUMN, line)) / 8) ** 3
        number, largest, _ = regions(~board)
        score = (
            60 * lines + 25 * lines**2 + 28 * max(ratio - 0.4, 0) - 18 * max(0.4 - ratio, 0) + 0.65 * moves + 5 * fill
        )
        score += 0.25 * largest - 0.5 * number - 0.4 * max(count(board) - 44, 0)
        scores[move] = score + 8 * (left == 0) - 160 * (left > 0 and moves == 0)
    return scores


def hand_made(view: View) -> np.ndarray:
    positions = engine.positions(*(view.observations[key] for key in ("board", "hand", "available")))
    children, parents, actions = expand(positions, 8, INSIDE)
    table = np.full(view.masks.shape, -np.inf)
    table[parents, actions] = hand_made_scores(positions, children, parents, actions)
    return table.argmax(axis=1)


def baseline(dealer: str, player: Player) -> dict[str, float]:
    envs = Batched(EnvRecipe("selftaught/BlockBlast-v0", {"shape_pool": "all", "hand_generator": dealer}), GAMES)
    return play_episodes(envs, player, range(TEST_SEED, TEST_SEED + GAMES), CAP).summary()


def command(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "selftaught", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def scored(*arguments: object) -> dict[str, float]:
    lines = (line.split() for line in command("test", *arguments).splitlines())
    return {name.removeprefix("test/"): float(value) for name, value in lines}


def trained(name: str, seed: int, work: Path) -> dict[str, dict[str, float]]:
    run_dir, began = work / f"{name}-{seed}", time.perf_counter()
    command("fit", "--config", name, "--seed_everything", seed, "--run_dir", run_dir)
    timed = {"seconds": time.perf_counter() - began}
    results = {
        "search, untrained": scored("--config", name, "--seed_everything", seed, *SEARCH[name]),
        "trained": scored("--run_dir", run_dir, "--model.network.search_width=0") | timed,
        "search, trained": scored("--run_dir", run_dir, *SEARCH[name]) | timed,
    }
    print(name, seed, json.dumps({player: result["stages_mean"] for player, result in results.items()}), flush=True)
    return results


def row(dealer: str, player: str, runs: list[dict[str, float]]) -> str:
    def column(key: str, form: str) -> str:
        values = [run[key] for run in runs if key in run]
        return spread(values, form) if len(values) > 1 else "".join(f"{value:{form}}" for value in values)

    cells = [
        column("stages_mean", ",.1f"),
        column("stages_median", ",.0f"),
        column("capped", ".0f"),
        column("seconds", ".0f"),
    ]
    return f"| `{dealer}` | {player} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=DEALERS, default=list(DEALERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    players = {
        "random": lambda view: (rng.random(view.masks.shape) + view.masks).argmax(axis=1),
        "hand-made": hand_made,
    }
    baselines = {
        (dealer, name): baseline(dealer, player) for dealer in DEALERS.values() for name, player in players.items()
    }
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(options.workers) as pool:
        jobs = {
            name: [pool.submit(trained, name, seed, Path(work)) for seed in range(options.seeds)]
            for name in options.recipes
        }
        results = {name: [job.result() for job in seeds] for name, seeds in jobs.items()}
    print("| Dealer | Player | Mean stages | Median | Games at the cap | Training, s |\n" + "|---" * 6 + "|")
    for name in options.recipes:
        dealer = DEALERS[name]
        for player in players:
            print(row(dealer, player, [baselines[dealer, player]]))
        for player in results[name][0]:
            print(row(dealer, player, [run[player] for run in results[name]]))


if __name__ == "__main__":
    main()
