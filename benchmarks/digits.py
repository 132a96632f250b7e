"""The `mixture` recipe's data for `selftaught compare`, with splits and wrong labels that follow the run's seed."""

import torch
from torch.utils.data import TensorDataset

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


class TurnedDigits(Mixture):
    """Each source's images are turned or mirrored in a way of its own, unless `alike`. The target's are upright."""

    def __init__(self, alike: bool = False, sampler: Sampler | None = None, total_steps: int = 400) -> None:
        seed = torch.initial_seed()

        def turned(split: str, way: int) -> TensorDataset:
            images, labels = Digits(split, way, 6, seed=seed).tensors
            images = images.view(-1, 8, 8).rot90(0 if alike else way % 4, (1, 2))
            return TensorDataset((images.mT if way > 3 and not alike else images).flatten(1), labels)

        train, val = ({f"way_{way}": turned(split, way) for way in range(6)} for split in ("train", "val"))
        test = {"digits": Digits("test", seed=seed)}
        super().__init__(train, val, sampler, 32, total_steps, test, target=val["way_0"])
