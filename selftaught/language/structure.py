"""What counting alone can predict of a topic's text. It tells noise from text, however well a model knows either."""

import numpy as np

from selftaught.language.streams import Stream

_SAMPLE, _WINDOW = 16_384, 128
# Prose and code gain 14% or more, under characters and under vocabularies of up to 49,000. Random text gains under 3%.
_LEAST_GAIN = 0.05


def structure(stream: Stream) -> tuple[float, bool]:
    """The loss under the stream's token frequencies, and whether knowing the token before lowers it."""
    starts = stream.window_starts(_WINDOW, _SAMPLE)
    windows = [stream.read(start, min(_WINDOW + 1, len(stream) - start)) for start in starts]
    before = np.concatenate([window[:-1] for window in windows]).astype(np.int64)
    after = np.concatenate([window[1:] for window in windows]).astype(np.int64)
    counts = _counts(after)
    # Each token is predicted from all the others, so a pair that occurs once gains nothing.
    alone, contexts = np.maximum(counts - 1, 0.1) / len(after), _counts(before) - 1
    following = np.where(contexts > 0, (_counts(before << 32 | after) - 1) / np.maximum(contexts, 1), alone)
    gains = np.log((alone + following) / 2).mean() > (1 - _LEAST_GAIN) * np.log(alone).mean()
    return float(-np.log(counts / len(after)).mean()), bool(gains)


def _counts(values: np.ndarray) -> np.ndarray:
    """How often each occurs."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places]
