"""Writes a network and its tokenizer as a Hugging Face folder."""

import json
from functools import lru_cache
from pathlib import Path

import tokenizers

from selftaught.files.storage import new_folder
from selftaught.language.networks.base import Network
from selftaught.language.tokenizer import CONFIG_FILE, JSON_FILE, JsonTokenizer, Tokenizer


def export_network(network: Network, tokenizer: Tokenizer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    import transformers

    transformers.logging.disable_progress_bar()
    with new_folder(folder) as staging:
        network.export(staging, tokenizer)
        as_exported(tokenizer).save(staging)


@lru_cache(maxsize=1)
def as_exported(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer in files with which `transformers` encodes a prompt as a document's opening was in training."""
    if JSON_FILE not in tokenizer.files:
        from selftaught.language.sentencepiece_export import as_tokenizer_json

        return as_tokenizer_json(tokenizer)
    model = tokenizers.Tokenizer.from_str(tokenizer.files[JSON_FILE].decode("utf-8-sig"))
    model.no_truncation()
    model.no_padding()
    # Without a config, transformers would take the tokenizer for that of the network's family.
    if CONFIG_FILE in tokenizer.files and model.encode("a").ids == tokenizer.start_ids + tokenizer.encode("a"):
        return tokenizer
    # An encoder's tokenizer, such as T5's, ends each text, after which there is nothing to continue.
    starts = [(tokenizer.pieces[index], index) for index in tokenizer.start_ids]
    template = [*(piece for piece, _ in starts), "$A"]
    model.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=starts)
    plain = JsonTokenizer.around(model, None if tokenizer.end_id is None else tokenizer.pieces[tokenizer.end_id])
    config = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}"))
    kept = {key: config[key] for key in ("bos_token", "pad_token", "unk_token", "chat_template") if key in config}
    config = json.dumps(kept | json.loads(plain.files[CONFIG_FILE]), indent=2).encode()
    return JsonTokenizer(tokenizer.files | plain.files | {CONFIG_FILE: config})
