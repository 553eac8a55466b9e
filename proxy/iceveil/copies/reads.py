"""Gathers the governed files of one read, building those that are missing."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from cachetools import LRUCache, TTLCache
from pyiceberg.expressions import And

from iceveil.api import BadRequest
from iceveil.config.settings import Settings
from iceveil.copies.build import FileStats
from iceveil.copies.copy import Copy
from iceveil.copies.files import Files
from iceveil.copies.filters import Filter
from iceveil.copies.pruning import for_source, may_match, to_iceberg
from iceveil.copies.records import Origin, Record
from iceveil.copies.scheduling import BuildQueue, Pool, Shared
from iceveil.copies.shapes import Shape, shape_of
from iceveil.copies.store import Space, Store, layout
from iceveil.source import SourceFile, list_appended, list_files
from iceveil.telemetry.metrics import counter

CACHE = counter("copy_cache_total", "Governed files that reads needed: hit if it was built already.", ["result"])

Progress = Callable[[int, int], None]
A = TypeVar("A")
B = TypeVar("B")

_SHAPES_PER_COPY = 8
# A plan of this many files is remembered for a while, not checked file by file. Opening a file still mends it.
_LARGE_PLAN = 500
_REMEMBERED_FILES = 100_000
_REMEMBERED_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Read:
    """The rows and columns that a plan or a manifest list needs."""

    copy: Copy
    snapshot_id: int
    as_of: int | None
    """The snapshot whose schema the files must suit, besides the current one."""
    shape: Shape
    filter: Filter = True
    """Loosened."""
    after_snapshot_id: int | None = None
    """Set for a read of appends alone."""
    may_be_wider: bool = False

    @property
    def key(self) -> Hashable:
        """Equal for reads with the same result."""
        return self.copy.id, self.snapshot_id, self.after_snapshot_id, self.shape.digest, self.filter, self.may_be_wider


class Governed(NamedTuple):
    """A source file with visible rows, and its governed file."""

    source: SourceFile
    name: str
    stats: FileStats


class Survey:
    """How far a read has come."""

    def __init__(self, read: Read, sources: list[SourceFile], source_filter: Filter) -> None:
        self.read = read
        self.sources = sources
        self.records: dict[int, Record] = {}
        self._source_filter = source_filter
        self._size = 0
        self._projected_size = 0.0
        # With every row visible and wanted, the fullest file tells the size of the rest before they are built.
        self._sample = None
        if sources and source_filter is True and not read.copy.redaction.filters_rows:
            self._sample = max(range(len(sources)), key=lambda index: sources[index].record_count)

    def add(self, index: int, record: Record, shape: Shape) -> None:
        """Note the governed file of one source."""
        self.records[index] = record
        if record.stats is None or shape is not self.read.shape:
            return
        if may_match(self._source_filter, record.stats):
            self._size += record.stats.size
        if index == self._sample:
            rows = sum(source.record_count for source in self.sources)
            self._projected_size = record.stats.size * rows / max(self.sources[index].record_count, 1)

    def missing(self) -> list[int]:
        """The sources with no governed file yet, the sample first."""
        return sorted((i for i in range(len(self.sources)) if i not in self.records), key=lambda i: i != self._sample)

    def exceeds(self, limit: int) -> bool:
        """Only governed sizes count. Source sizes would let a refusal tell about hidden rows."""
        return self._size > limit or self._projected_size > 2 * limit


class Reads:
    """A read whose files all exist never enters the build queue."""

    def __init__(self, files: Files, store: Store, space: Space, settings: Settings) -> None:
        self._files = files
        self._store = store
        self._space = space
        self._limit = settings.store.max_copy_size
        self._concurrency = settings.builds.concurrency
        self.pool = Pool(8, "iceveil-plan")
        self._lookups = Pool(16, "iceveil-lookup")
        self._queue = BuildQueue(settings.builds)
        self._reads: Shared[list[Governed]] = Shared()
        self._builds: Shared[Record] = Shared()
        self._shapes: LRUCache[str, dict[str, Shape]] = LRUCache(1024)
        self._plans: TTLCache[Hashable, list[Governed]] = TTLCache(
            _REMEMBERED_FILES, min(space.slack, _REMEMBERED_SECONDS), getsizeof=len
        )
        self._lock = threading.Lock()

    async def gather(self, make: Callable[[], Read | None], caller: str) -> list[Governed]:
        """The files that may hold rows of the read that `make`, which may block, describes."""
        survey = await self.pool.run(self._answer_or_survey, make)
        if isinstance(survey, list):
            return survey
        return await self._reads.join(survey.read.key, lambda: self._complete(survey, caller, lambda done, total: None))

    async def warm(self, read: Read, progress: Progress) -> list[Governed]:
        """Lift the size limit from the copy, and build all of the read."""
        await self.pool.run(self._space.keep, layout.record(read.copy.id, "warmed"), b"")
        survey = await self.pool.run(self._survey, read)
        progress(len(survey.records), len(survey.sources))
        return await self._complete(survey, "", progress)

    async def rebuild(self, copy: Copy, origin: Origin, caller: str) -> None:
        """Build a lost file again, if the table still has its source."""
        if found := await self.pool.run(self._trace, copy, origin):
            read, source = found
            await self._reads.join((copy.id, read.shape.digest, source.path), lambda: self._mend(read, source, caller))

    def each(self, work: Callable[[A], B], items: Iterable[A]) -> list[B]:
        """Call the store for each item, many at once if it is far away. It blocks."""
        return list(self._lookups.map(work, items) if self._store.remote else map(work, items))

    def forget(self) -> None:
        """Trust no plan's files to be in the store."""
        with self._lock:
            self._plans.clear()

    async def cancel(self) -> None:
        """Drop the builds that have not started."""
        await self._reads.cancel()
        await self._builds.cancel()

    def close(self) -> None:
        """Wait for the threads."""
        for pool in (self.pool, self._lookups, self._queue.pool):
            pool.shutdown(cancel_futures=True)

    def _answer_or_survey(self, make: Callable[[], Read | None]) -> list[Governed] | Survey:
        if (read := make()) is None:
            return []
        with self._lock:
            remembered = self._plans.get((read.key, self._files.recipe(read.copy)))
        if remembered:
            CACHE.labels("hit").inc(len(remembered))
            return remembered
        survey = self._survey(read)
        self._check_size(survey)
        return self._hand_out(survey) if len(survey.records) == len(survey.sources) else survey

    def _survey(self, read: Read) -> Survey:
        copy, program = read.copy, read.shape.program
        source_filter = for_source(read.filter, copy.redaction.masked_ids)
        condition = And(program.may_keep, to_iceberg(source_filter, program.read_schema))
        if read.after_snapshot_id is None:
            sources = list_files(copy.source, read.snapshot_id, program.read_schema, condition)
        else:
            sources = list_appended(
                copy.source, read.after_snapshot_id, read.snapshot_id, program.read_schema, condition
            )
        survey = Survey(read, sources, source_filter)
        find = partial(self._files.find, copy, self._files.recipe(copy), shapes=self._usable_shapes(read))
        for index, found in enumerate(self.each(find, sources)):
            if found:
                survey.add(index, *found)
        CACHE.labels("hit").inc(len(survey.records))
        CACHE.labels("miss").inc(len(sources) - len(survey.records))
        return survey

    def _usable_shapes(self, read: Read) -> list[Shape]:
        """The read's own shape, then the wider ones that this copy may have, narrowest first."""
        if not read.may_be_wider:
            return [read.shape]
        # What a plan of every column builds, and what a manifest list does.
        full = [shape_of(read.copy, as_of) for as_of in {read.as_of, read.snapshot_id}]
        with self._lock:
            seen = self._shapes.setdefault(read.copy.id, {})
            seen[read.shape.digest] = seen.pop(read.shape.digest, read.shape)
            if len(seen) > _SHAPES_PER_COPY:
                del seen[next(iter(seen))]
            known = seen | {shape.digest: shape for shape in full}
        wider = [shape for shape in known.values() if shape.columns > read.shape.columns]
        return [read.shape, *sorted(wider, key=lambda shape: (len(shape.columns), shape.digest))]

    def _check_size(self, survey: Survey) -> None:
        if survey.exceeds(self._limit) and not self._space.renew(layout.record(survey.read.copy.id, "warmed")):
            raise BadRequest(
                "This read needs more governed data than iceveil builds on demand (store.max_copy_size). Use scan "
                "planning and read fewer columns or partitions, or ask an operator to run `iceveil warm` on the table"
            )

    def _hand_out(self, survey: Survey) -> list[Governed]:
        read, result = survey.read, []
        for index, source in enumerate(survey.sources):
            record = survey.records[index]
            if record.stats and may_match(read.filter, record.stats):
                self._files.hand_out(read.copy, record)
                result.append(Governed(source, record.name, record.stats))
        if read.may_be_wider and _LARGE_PLAN <= len(result) <= _REMEMBERED_FILES:
            with self._lock:
                self._plans[read.key, self._files.recipe(read.copy)] = result
        return result

    async def _complete(self, survey: Survey, caller: str, progress: Progress) -> list[Governed]:
        with self._queue.admit(caller):
            missing = iter(survey.missing())
            workers = [
                asyncio.create_task(self._work(survey, missing, caller, progress)) for _ in range(self._concurrency)
            ]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
        return await self.pool.run(self._hand_out, survey)

    async def _work(self, survey: Survey, missing: Iterator[int], caller: str, progress: Progress) -> None:
        for index in missing:
            survey.add(index, await self._build(survey.read, survey.sources[index], caller), survey.read.shape)
            progress(len(survey.records), len(survey.sources))
            if survey.exceeds(self._limit):
                await self.pool.run(self._check_size, survey)

    async def _mend(self, read: Read, source: SourceFile, caller: str) -> list[Governed]:
        with self._queue.admit(caller):
            await self._build(read, source, caller)
        return []

    async def _build(self, read: Read, source: SourceFile, caller: str) -> Record:
        def build() -> Record:
            # An appended file may be gone by the end of the range.
            live_in = read.snapshot_id if read.after_snapshot_id is None else source.snapshot_id
            column_ids = [field.field_id for field in read.shape.schema.fields]
            origin = Origin(self._files.source_digest(source), live_in, read.as_of, column_ids)
            return self._files.build(read.copy, source, read.shape, origin, partial(may_match, read.filter))

        key = read.copy.id, read.shape.digest, source.path, source.snapshot_id, source.deletes
        return await self._builds.join(key, lambda: self._queue.run(caller, build))

    def _trace(self, copy: Copy, origin: Origin) -> tuple[Read, SourceFile] | None:
        metadata = copy.source.table.metadata
        live = {snapshot["snapshot-id"] for snapshot in metadata.get("snapshots") or ()}
        snapshot_id = origin.snapshot_id if origin.snapshot_id in live else metadata.get("current-snapshot-id")
        if snapshot_id is None or snapshot_id not in live:
            return None
        as_of = origin.as_of if origin.as_of in live else None
        read = Read(copy, snapshot_id, as_of, shape_of(copy, as_of, origin.column_ids), filter=False)
        sources = list_files(copy.source, snapshot_id, read.shape.program.read_schema)
        return next(((read, source) for source in sources if self._files.source_digest(source) == origin.source), None)
