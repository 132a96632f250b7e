"""The `mixture` recipe's data for `selftaught compare`, with splits and wrong labels that follow the run's seed."""

import torch

from selftaught.datamodules import Mixture
from selftaught.examples.digits import Digits
from selftaught.sampling import Sampler

SOURCES = [f"{kind}_{letter}" for kind in ("clean", "noisy") for letter in "abc"]


class NoisyDigits(Mixture):
    """`wrong` is the share of random labels in the last three sources."""

    def __init__(self, wrong: float = 1.0, sampler: Sampler | None = None, total_steps: int = 400) -> None:
        seed = torch.initial_seed()
        train, val = (
            {name: Digits(split, place, 6, wrong * (place >= 3), seed) for place, name in enumerate(SOURCES)}
            for split in ("train", "val")
        )
        super().__init__(train, val, sampler, 32, total_steps, {"digits": Digits("test", seed=seed)})
