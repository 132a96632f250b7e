"""How a run's weights reach a vLLM server, and leave it again.

Every version gets a new name. An adapter is sampled by that name, so a server that has lost it says so. Full weights
are sampled by the model's name, so the server is given the version as a label, and asked for it afterwards.
"""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from selftaught.errors import UserError
from selftaught.files import hub
from selftaught.files.locks import Lock
from selftaught.files.storage import writing
from selftaught.reasoning.policy.vllm_server import Card, Fault, Server

_PREFIX = "selftaught-"
_TIED = "tied.safetensors"
_OWNER = re.compile(_PREFIX + "[0-9a-f]{16}")
_FOR_ADAPTERS = "Start it with --enable-lora, a large enough --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
_FOR_WEIGHTS = "Start it with VLLM_SERVER_DEV_MODE=1."


class Uploads:
    """One process's, in a locked folder under `root`. What a killed process left there is removed by the next."""

    def __init__(self, server: Server, root: Path, as_adapter: bool) -> None:
        self.server, self.as_adapter = server, as_adapter
        self._folder = root / f"{_PREFIX}{uuid.uuid4().hex[:16]}"
        self._lock = Lock(self._folder / "lock")
        with writing(self._folder):
            self._folder.mkdir(parents=True)
            self._lock.acquire()
        self._abandoned = {each.name for each in list(root.iterdir()) if each != self._folder and _sweep(each)}
        self._versions = 0
        self._installed = self._touched = False

    @property
    def _version(self) -> str:
        return f"{self._folder.name}.{self._versions}"

    @property
    def _path(self) -> Path:
        return self._folder / str(self._versions)

    def write(self, save: Callable[[Path], None]) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
        self._versions += 1
        self._installed = False
        with writing(self._path):
            self._path.mkdir()
            save(self._path)

    def model(self, cards: list[Card]) -> str:
        """The name to sample by."""
        return self._version if self.as_adapter else cards[0].name

    def is_current(self, cards: list[Card]) -> bool | None:
        """Whether the server still holds what `install` gave it. None if it cannot say."""
        if not self._installed:
            return False
        label = self.server.label()
        if self.as_adapter:
            return any(card.name == self._version for card in cards) and not _is_a_runs(label)
        return None if label is None else label == self._version

    def require_current(self) -> None:
        if self.is_current(self.server.cards()) is False:
            raise _lost()

    def distrust(self) -> None:
        """Have the weights installed again, under a name for which the server has cached nothing."""
        if self._installed:
            path, self._installed = self._path, False
            self._versions += 1
            path.rename(self._path)

    def install(self, cards: list[Card]) -> None:
        self.distrust()
        try:
            self._install_adapter(cards) if self.as_adapter else self._install_weights()
        except Fault as fault:
            if fault.status not in (400, 404, 405, 500):
                raise
            needs = _FOR_ADAPTERS if self.as_adapter else _FOR_WEIGHTS
            remedy = f"{needs} It must be able to read {self._folder.parent}, which generator.folder sets."
            lasting = fault.status != 500 or "max_lora_rank" in fault.reason
            raise Fault(f"{fault.reason} {remedy}", lasting) from None
        self._installed = True

    def _install_adapter(self, cards: list[Card]) -> None:
        if _is_a_runs(self.server.label()):
            raise Fault("holds another run's weights in place of our adapter's base. Restart it, or use another.", True)
        self._unload(cards)
        self._touched = True
        self.server.call("/v1/load_lora_adapter", {"lora_name": self._version, "lora_path": str(self._path)}, slow=True)

    def _unload(self, cards: list[Card]) -> None:
        for card in cards:
            if card.name.partition(".")[0] in (self._folder.name, *self._abandoned):
                self.server.call("/v1/unload_lora_adapter", {"lora_name": card.name})

    def _install_weights(self) -> None:
        # The label comes first, so that a restart at any later moment shows.
        if has_labels := self.server.label() is not None:
            self.server.set_label(self._version)
        self._touched = True
        self._reload(str(self._path))
        if has_labels and self.server.label() != self._version:
            self.server.set_label(f"{_PREFIX}contested")  # or the other run would take these weights for its own
            raise _lost()

    def _reload(self, path: str) -> None:
        self.server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, slow=True)
        if self.server.call("/reset_prefix_cache", {}) == {"success": False}:
            raise Fault("cannot empty its prefix cache while it serves others. A run of full weights needs its own.")

    def close(self, pretrained: Callable[[Path], None] | None) -> None:
        """A server that holds our full weights gets those that `pretrained` writes, which it started with."""
        with suppress(OSError, UserError):  # a server that is gone holds nothing, and any other keeps our label
            if self._touched and self.as_adapter:
                self._unload(self.server.cards())
            elif self._touched and pretrained and (label := self.server.label()) in (None, self._version):
                self.write(pretrained)
                self._reload(str(self._path))
                if label is not None:
                    self.server.set_label("default")
        self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)


def save_pretrained(name: str, commit: str | None, folder: Path) -> None:
    model = hub.from_pretrained("AutoModelForCausalLM", name, revision=commit, dtype="auto")
    model.save_pretrained(folder)
    hub.from_pretrained("AutoTokenizer", name, revision=commit).save_pretrained(folder)
    repeat_tied(folder, model.all_tied_weights_keys)


def repeat_tied(folder: Path, ties: Mapping[str, str]) -> None:
    """Store tied weights under each of their names, or vLLM on a CPU goes on with a packed copy of the old output's."""
    files = {name: path for path in folder.glob("*.safetensors") for name in safe_open(path, "pt").keys()}  # noqa: SIM118
    missing = {name: source for name, source in ties.items() if name not in files and source in files}
    if missing:
        copies = {name: safe_open(files[source], "pt").get_tensor(source) for name, source in missing.items()}
        save_file(copies, folder / _TIED, {"format": "pt"})
        for path in folder.glob("*.safetensors.index.json"):
            index = json.loads(path.read_text())
            index["weight_map"] |= dict.fromkeys(copies, _TIED)
            path.write_text(json.dumps(index))


def _lost() -> Fault:
    return Fault(
        "has lost our weights: it restarted, or another run replaced them. A run of full weights needs its own."
    )


def _is_a_runs(label: str | None) -> bool:
    return label is not None and label.startswith(_PREFIX)


def _sweep(folder: Path) -> bool:
    """Remove it if its process has died. One that has no lock yet is being made."""
    with suppress(OSError):
        if _OWNER.fullmatch(folder.name) and (folder / "lock").exists() and (lock := Lock(folder / "lock")).acquire():
            lock.release()
            shutil.rmtree(folder)
            return True
    return False
