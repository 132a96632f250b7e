"""The pretrained model under a policy, and the digests by which a checkpoint can leave its weights out."""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from selftaught.errors import UserError
from selftaught.files import hub


@dataclass
class Base:
    name: str
    """On the Hub, or a folder's absolute path."""
    commit: str | None
    dtype: str
    """That it is loaded in."""
    digests: dict[str, str] = field(default_factory=dict, repr=False)
    """Of each weight as it was loaded, if `load` was asked for them and this rank has read the weights."""

    @classmethod
    def named(cls, name: str, revision: str | None, dtype: str) -> "Base":
        folder = os.path.expanduser(name)
        return cls(os.path.abspath(folder) if os.path.isdir(folder) else name, hub.commit_of(name, revision), dtype)

    def load(self, with_digests: bool = True) -> Any:
        options = {"revision": self.commit, "dtype": getattr(torch, self.dtype), "output_loading_info": True}
        model, report = hub.from_pretrained("AutoModelForCausalLM", self.name, **options)
        if getattr(model, "is_quantized", False):
            raise UserError(f"{self.name} is quantised, so it can be neither trained nor merged. Use its 16-bit form.")
        if with_digests and model.device.type != "meta":
            # What the files lack is random, and so is a checkpoint's to hold.
            self.digests = digests_of({k: v for k, v in model.state_dict().items() if k not in report["missing_keys"]})
        return model

    def skeleton(self) -> Any:
        """The model without memory."""
        return hub.from_pretrained("AutoModelForCausalLM", self.name, revision=self.commit, device_map="meta")

    def digest(self, dtype: str | None = None) -> str:
        """Of all its weights. They do not depend on how its files are named or split."""
        if dtype in (None, self.dtype):
            return hashlib.sha256(json.dumps(self.digests, sort_keys=True).encode()).hexdigest()
        (other := replace(self, dtype=dtype)).load()
        return other.digest()


def digests_of(weights: Mapping[str, Tensor]) -> dict[str, str]:
    def digest(weight: Tensor) -> str:
        content = weight.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return hashlib.sha256(content.numpy().data).hexdigest()

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(weights, pool.map(digest, weights.values()), strict=True))
