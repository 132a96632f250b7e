"""Block Blast steps per second on one core, through the Gymnasium interface, with observations, masks and rewards.

    python benchmarks/engine.py

Play is uniformly random, so games are short and restarts frequent. Choosing the actions is not timed.
"""

import time

import gymnasium
import numpy as np
from common import spread

from selftaught.blockblast.dealers import DEALERS

ID = "selftaught/BlockBlast-v0"


def batched(dealer: str, seed: int, games: int = 1024, steps: int = 200) -> float:
    envs, rng = gymnasium.make_vec(ID, games, shape_pool="all", hand_generator=dealer), np.random.default_rng(seed)
    envs.reset(seed=seed * games)
    seconds = 0.0
    for _ in range(steps):
        actions = (rng.random((games, 192), np.float32) + envs.action_masks()).argmax(axis=1)
        began = time.perf_counter()
        envs.step(actions)
        seconds += time.perf_counter() - began
    return games * steps / seconds


def single(dealer: str, seed: int, steps: int = 5000) -> float:
    env, rng = gymnasium.make(ID, shape_pool="all", hand_generator=dealer), np.random.default_rng(seed)
    seen, _ = env.reset(seed=seed)
    seconds = 0.0
    for _ in range(steps):
        action = rng.choice(np.flatnonzero(seen["valid_actions"]))
        began = time.perf_counter()
        seen, _, ended, _, _ = env.step(action)
        if ended:
            seen, _ = env.reset()
        seconds += time.perf_counter() - began
    return steps / seconds


def main() -> None:
    batched("random", 0, steps=30)  # compiles, or loads the cache
    print("| Dealer | 1,024 games | One game |\n|---|---|---|")
    for dealer in DEALERS:
        rates = (spread([measure(dealer, seed) for seed in range(3)], ",.0f") for measure in (batched, single))
        print(f"| `{dealer}` | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
