"""Samplers and replay at equal tokens, on a messy library and on a clean one.

    python benchmarks/mixing.py                    the reported library
    python benchmarks/mixing.py --library tune     the one on which the defaults were chosen

The measure is the mean test loss of the six real topics. A shorter budget is a run of its own, with its whole schedule:
stopping a long run early would not show what fewer tokens can reach.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import spread
from lightning.pytorch import Trainer, seed_everything
from mixing_libraries import build

from selftaught.datamodules import Curriculum
from selftaught.language import Curiosity, Decoder, LearningProgress, ParetoReplay, Proportional, Sampler, Uniform
from selftaught.language.batches import TextBatch
from selftaught.language.corpus import Corpus
from selftaught.language.holdout import Holdout
from selftaught.lightning_modules import LanguageModel

STEPS, ROWS, CONTEXT, VOCABULARY = 500, 16, 128, 1024
HOLDOUT = Holdout(validation_fraction=0.05, test_fraction=0.1)
SHORTER = (0.8, 0.6)
SAMPLERS: dict[str, Callable[[], Sampler]] = {
    "uniform": Uniform,
    "proportional": Proportional,
    "curiosity": Curiosity,
    "learning progress": LearningProgress,
}


class Arm(NamedTuple):
    library: str
    sampler: str
    replay: bool = False
    budget: float = 1.0


class TimedModel(LanguageModel):
    probe_seconds = 0.0

    def score(self, batch: TextBatch) -> torch.Tensor:
        began = time.perf_counter()
        sums = super().score(batch)
        self.probe_seconds += time.perf_counter() - began
        return sums


def train(
    corpus: Path, tokenizer: Path, sampler: Sampler, replay: ParetoReplay | None, steps: int, seed: int
) -> dict[str, Any]:
    torch.set_num_threads(1)
    seed_everything(seed, verbose=False)
    model = TimedModel(
        Decoder(width=96, layers=2, heads=2), optimizer="muon", lr=0.01, warmup_steps=20, decay_fraction=0.6
    )
    data = Curriculum(
        str(corpus),
        str(tokenizer),
        context=CONTEXT,
        batch_size=ROWS,
        total_steps=steps,
        sampler=sampler,
        replay=replay,
        validation_fraction=HOLDOUT.validation_fraction,
        test_fraction=HOLDOUT.test_fraction,
        test_tokens=32768,
    )
    trainer = Trainer(accelerator="cpu", barebones=True, max_epochs=1, limit_val_batches=0, gradient_clip_val=1.0)
    began = time.perf_counter()
    trainer.fit(model, datamodule=data)
    seconds = time.perf_counter() - began
    tester = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    scores = tester.test(model, datamodule=data, verbose=False)[0]
    losses = {name: scores[f"test/loss/{name}"] for name in data.topic_names if name not in ("noise", "tiny")}
    return {
        "loss": float(np.mean(list(losses.values()))),
        "losses": losses,
        "shares": sampler.by_name(sampler.rows / sampler.rows.sum()),
        "probe_share": data.shared_state()["probed_tokens"] / (steps * ROWS * CONTEXT),
        "probe_time_share": model.probe_seconds / seconds,
    }


def prepare(name: str, work: Path) -> tuple[dict[str, Path], Path]:
    """Both libraries, and the one tokenizer that every run uses."""
    messy, clean = build(name, work)
    corpus = Corpus(messy, HOLDOUT)
    tokenizer = corpus.trained_tokenizer("bpe", VOCABULARY, retrain=True)
    tokenizer.save(work / name / "tokenizer")
    corpus.streams(tokenizer)
    print("Library:", " ".join(f"{topic.name}:{topic.fingerprint[:6]}" for topic in corpus.topics), flush=True)
    return {"messy": messy, "clean": clean}, work / name / "tokenizer"


def budget_to_reach(target: float, losses: dict[float, float]) -> float:
    """The budget at which the loss crosses `target`, linear in log tokens between the budgets run; NaN outside them."""
    budgets = sorted(losses, reverse=True)
    return float(np.exp(np.interp(target, [losses[b] for b in budgets], np.log(budgets), left=np.nan, right=np.nan)))


def report(results: dict[Arm, list[dict[str, Any]]]) -> None:
    losses = {arm: np.array([run["loss"] for run in runs]) for arm, runs in results.items()}
    print(
        "| Library | Sampler | Tokens | Loss | Against uniform | Noise, tiny | Probe tokens | Probe time |\n"
        + "|---" * 8
        + "|"
    )
    for arm, runs in results.items():
        junk = [np.mean([run["shares"].get(name, 0) for run in runs]) for name in ("noise", "tiny")]
        cells = [
            arm.library,
            arm.sampler + " with replay" * arm.replay,
            f"{arm.budget:.0%}",
            spread(losses[arm]),
            spread(losses[arm] / losses[Arm(arm.library, "uniform")] - 1, "+.1%"),
            f"{junk[0]:.1%}, {junk[1]:.1%}",
            f"{np.mean([run['probe_share'] for run in runs]):.1%}",
            f"{np.mean([run['probe_time_share'] for run in runs]):.1%}",
        ]
        print(f"| {' | '.join(cells)} |")
    for library, sampler in (("messy", "learning progress"), ("clean", "uniform")):
        curves = {budget: losses[Arm(library, sampler, False, budget)] for budget in (1.0, *SHORTER)}
        needed = [
            budget_to_reach(target, {budget: curve[seed] for budget, curve in curves.items()})
            for seed, target in enumerate(losses[Arm("messy", "uniform")])
        ]
        saved = spread(1 - np.array(needed), ".1%")
        print(f"{sampler} on the {library} library reaches messy uniform's final loss with {saved} fewer tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--library", choices=["report", "tune"], default="report")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2, help="one-thread runs at a time")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks/mixing"))
    options = parser.parse_args()
    libraries, tokenizer = prepare(options.library, options.work.absolute())
    arms = []
    for library, shortened in (("messy", "learning progress"), ("clean", "uniform")):
        arms += [Arm(library, sampler) for sampler in SAMPLERS] + [Arm(library, "learning progress", replay=True)]
        arms += [Arm(library, shortened, budget=budget) for budget in SHORTER]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        futures = {
            arm: [
                pool.submit(
                    train,
                    *(libraries[arm.library], tokenizer, SAMPLERS[arm.sampler]()),
                    *(ParetoReplay() if arm.replay else None, round(STEPS * arm.budget), seed),
                )
                for seed in range(options.seeds)
            ]
            for arm in arms
        }
        results = {}
        for arm, runs in futures.items():
            results[arm] = [run.result() for run in runs]
            print(f"{len(results)} of {len(arms)} arms done", flush=True)
    records = [{**arm._asdict(), "runs": runs} for arm, runs in results.items()]
    (options.work / f"{options.library}.json").write_text(json.dumps(records, indent=1))
    report(results)


if __name__ == "__main__":
    main()
