"""Groups a corpus's documents into topics: k-means on the TF-IDF of their openings, in a training sample."""

import json
import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from selftaught.errors import UserError
from selftaught.files.storage import write_atomically
from selftaught.language.corpus import Corpus
from selftaught.language.store.entries import digest

CLUSTER_LIMIT = 1000
_SAMPLE_BYTES, _OPENING, _TERMS = 2**23, 2000, 4096
# Words, and single signs. In scripts that put no spaces between words, each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TERM = rf"[{_UNSPACED}]|[^\W\d{_UNSPACED}]{{1,24}}|[^\w\s]"
_NAMING_WORDS = 3


class Clusters:
    """Labels each document with its nearest centre. It is its `state`, a JSON text, and travels as that."""

    def __init__(self, state: str) -> None:
        self.state, self.identity = state, digest(state)

    @cached_property
    def _parts(self) -> tuple[Any, list[str], np.ndarray]:
        held = json.loads(self.state)
        terms = _vectorizer(vocabulary=held["terms"])
        terms.idf_ = np.array(held["idf"])
        return terms, held["names"], np.array(held["centres"]) / 10_000

    def __call__(self, texts: Sequence[str]) -> list[str]:
        terms, names, centres = self._parts
        nearness = terms.transform(text[:_OPENING] for text in texts) @ centres.T - (centres**2).sum(1) / 2
        return [names[each] for each in nearness.argmax(1)]


def clusters_of(corpus: Corpus, count: int) -> Clusters:
    if count > CLUSTER_LIMIT:
        raise UserError(f"clusters is {count:,}; the limit is {CLUSTER_LIMIT:,}.")
    path = corpus.cache / "clusters" / digest(count, corpus.holdout, [topic.fingerprint for topic in corpus.topics])
    if not path.is_file():
        write_atomically(path, _fitted([text[:_OPENING] for text in corpus.sample(_SAMPLE_BYTES)], count))
    return Clusters(path.read_text())


def _vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=_TERM, sublinear_tf=True, **options)


def _fitted(texts: list[str], count: int) -> str:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    texts = sorted({text for text in texts if re.search(_TERM, text)})
    if len(texts) < count:
        raise UserError(
            f"clusters is {count:,}, but a sample of the corpus has {len(texts):,} different documents with words. "
            "Ask for fewer, or cut long files into records."
        )
    terms = _vectorizer(max_features=_TERMS)
    vectors = terms.fit_transform(texts)
    # Threads would add in an order of their own. A cluster that stays empty becomes no topic, as the table shows.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        means = KMeans(count, n_init=3, max_iter=30, random_state=0).fit(vectors)
    centres = means.cluster_centers_[np.argsort(-np.bincount(means.labels_, minlength=count), kind="stable")]
    words, names = terms.get_feature_names_out(), []
    for number, standing in enumerate(centres - np.asarray(vectors.mean(0)), start=1):
        typical = [word for word in words[np.argsort(-standing, kind="stable")[:50]] if re.fullmatch(r"\w+", word)]
        names.append("_".join([f"{number:0{len(str(count))}}", *typical[:_NAMING_WORDS]]))
    rounded = (centres * 10_000).round().astype(int).tolist()
    return json.dumps({"terms": words.tolist(), "idf": terms.idf_.tolist(), "names": names, "centres": rounded})
