"""The cache as processes share it: who reads and tokenises what, and who waits."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from selftaught.errors import explained
from selftaught.files import parts
from selftaught.files.locks import Lock
from selftaught.language.reading.fields import Fields
from selftaught.language.store.entries import digest
from selftaught.language.survey import Shard, Survey, cached_survey, require_few_topics, survey
from selftaught.language.token_cache import TokenCache
from selftaught.machine.console import Meter, printable

log = logging.getLogger(__name__)


class Workshop:
    def __init__(self, root: Path, cache: Path) -> None:
        self.root, self.cache = root, cache

    def lock(self, *job: object) -> Lock:
        return Lock(self.cache / "locks" / digest(str(self.root), *job))

    def writing(self) -> ExitStack:
        stack, remedy = ExitStack(), "Set SELFTAUGHT_CACHE to another folder."
        stack.enter_context(explained(f"Cannot write the cache in {self.cache}", remedy=remedy))
        return stack

    @contextmanager
    def working(self, title: str, total: int, lock: Lock | None = None) -> Iterator[Callable[[int], None]]:
        """One process at a time does a job on this corpus. The others wait, for as long as it takes."""
        lock, done = lock or self.lock(), 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            meter.update(min(1.0, done / max(total, 1)), f"{done / 1e6:,.0f} MB")

        with self.writing() as stack:
            stack.callback(lock.release)
            if not lock.acquire():
                log.info("Waiting for another process that is preparing %s.", printable(str(self.root)))
                lock.acquire(math.inf)
            meter = stack.enter_context(Meter(title))
            yield advance

    def surveys(self, paths: Sequence[Path], fields: Fields) -> dict[Path, Survey]:
        """Read this process's part of the files, then any part that no other has begun, and wait for the rest.

        What follows needs every file, and a task of an array cannot count on another to start while it waits.
        """
        known = {path: found for path in paths if (found := cached_survey(path, fields, self.cache))}
        topics = {name for found in known.values() for name in found.topics}
        own, total = parts.current.get()
        for patient in (False, True):
            for part in ((own + turn) % total for turn in range(total)):
                if not (new := [path for path in paths[part::total] if path not in known]):
                    continue
                lock = self.lock("reading", part, total)
                with self.writing():
                    if not (patient or lock.acquire()):
                        continue
                with self.working("Reading", sum(path.stat().st_size for path in new), lock) as advance:
                    for path in new:
                        known[path] = found = self._survey(path, fields, advance)
                        topics.update(found.topics)
                        require_few_topics(topics, f"topic_field {fields.topic}")
        return known

    def _survey(self, path: Path, fields: Fields, advance: Callable[[int], None]) -> Survey:
        """Progress is in bytes on disk, which a compressed file's text outruns."""
        left = path.stat().st_size

        def within_file(size: int) -> None:
            nonlocal left
            advance(step := min(size, left // 2))
            left -= step

        found = cached_survey(path, fields, self.cache) or survey(path, fields, self.cache, within_file)
        advance(left)
        return found

    def tokenise(self, shards: Sequence[Shard], cache: TokenCache) -> None:
        """This process's part of what the cache lacks. Raises `PartDone` if the others' is still to come."""
        part = parts.current.get()
        distinct = list({shard.digest: shard for shard in shards if not shard.array}.values())
        if missing := [shard for shard in distinct[part.number :: part.total] if not cache.holds(shard)]:
            size = sum(shard.bytes for shard in missing)
            log.info("Tokenising %d of %d shards (%.1f MB).", len(missing), len(distinct), size / 1e6)
            with self.working("Tokenising", size, self.lock("tokenising", *part)) as advance:
                cache.fill(missing, advance)
        if part.total > 1 and (left := sum(not cache.holds(shard) for shard in distinct)):
            raise parts.PartDone(f"Part {part} is done. {left:,} of {len(distinct):,} shards are left for the others.")
