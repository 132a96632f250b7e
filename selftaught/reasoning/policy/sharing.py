"""Work that the ranks share between two steps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from selftaught.errors import InterruptionError

Item = TypeVar("Item")
Result = TypeVar("Result")


def shared(
    work: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    rank: int,
    ranks: int,
    gather: Callable[[Any], list[Any]],
) -> list[Result]:
    """Each rank does `work` on its part of the items, and gets all results. If one is interrupted, all are."""
    try:
        own = work(items[rank::ranks])
    except InterruptionError as error:
        gather(str(error))
        raise
    parts = gather(own)
    if message := next((part for part in parts if isinstance(part, str)), None):
        raise InterruptionError(message)
    return [parts[number % ranks][number // ranks] for number in range(len(items))]
