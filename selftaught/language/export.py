"""Writes a network and its tokenizer as a Hugging Face folder."""

from pathlib import Path

from selftaught.files.storage import new_folder
from selftaught.language.networks.base import Network
from selftaught.language.sentencepiece_export import as_tokenizer_json
from selftaught.language.tokenizer import JSON_FILE, Tokenizer


def export_network(network: Network, tokenizer: Tokenizer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    import transformers

    transformers.logging.disable_progress_bar()
    with new_folder(folder) as staging:
        network.export(staging, tokenizer)
        (tokenizer if JSON_FILE in tokenizer.files else as_tokenizer_json(tokenizer)).save(staging)
