"""Groups a corpus's documents into topics by the words that they use."""

from pathlib import Path

from selftaught.errors import UserError
from selftaught.language.corpus import Corpus, Labeller


def clusters_of(corpus: Corpus, count: int, run_dir: Path | None, reports: bool) -> Labeller:
    raise UserError("clusters is not available.")
