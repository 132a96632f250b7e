"""Loading from Hugging Face by name or folder, with errors that a user can act on."""

import os
from contextvars import ContextVar
from typing import Any

from selftaught.errors import UserError

building_hollow = ContextVar("building_hollow", default=False)


def from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`. Code that comes with a model is never run."""
    import transformers
    from safetensors import SafetensorError

    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(name)
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise UserError(f"The folder {name} does not exist.")
    if auto_class.startswith("AutoModel"):
        options["use_kernels"] = False  # or it fetches compiled code from the Hub, which compute nodes cannot reach
        if building_hollow.get():
            options["device_map"] = "meta"  # so that the weights are not even read
    try:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        if os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0") and not os.path.isdir(name):
            reason += " HF_HUB_OFFLINE is set: run `selftaught prepare` with this config where there is a network."
        raise UserError(f"Cannot load {name!r} as a folder or a Hugging Face name ({auto_class}): {reason}") from error


def download(name: str, revision: str | None) -> None:
    """Loading fetches just the files that training will ask for. The weights keep their stored type, to save memory."""
    from_pretrained("AutoModelForCausalLM", name, revision=revision, dtype="auto")
