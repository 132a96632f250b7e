"""Writes a network and its tokenizer as a Hugging Face folder."""

import os
import tempfile
from pathlib import Path

from selftaught.errors import UserError
from selftaught.language.networks.base import Network
from selftaught.language.sentencepiece_export import as_tokenizer_json
from selftaught.language.tokenizer import JSON_FILE, Tokenizer


def export_network(network: Network, tokenizer: Tokenizer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists and is not empty. Remove it, or export to another folder.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            staging = Path(scratch) / "export"
            staging.mkdir()
            network.export(staging, tokenizer)
            (tokenizer if JSON_FILE in tokenizer.files else as_tokenizer_json(tokenizer)).save(staging)
            os.replace(staging, folder)
    except OSError as error:
        raise UserError(f"Cannot export to {folder}: {error.strerror or error}.") from error
