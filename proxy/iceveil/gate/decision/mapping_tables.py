"""Loads the tables that policies' subqueries read, and finds which policies read a given table."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from iceveil.api import Inventoried, Name, Refusal, Resource, Restriction, fold_case, loose_name
from iceveil.catalog.tables import Tables
from iceveil.gate.decision.revision import Revision
from iceveil.memory import SizedCache
from iceveil.policy import MappingTable, expression_of
from iceveil.policy.tree import Exists, subqueries_of
from iceveil.source import Source, check_readable, file_schema, read_table


class MappingTables:
    """Loads mapping tables as the proxy, and caches the rows of each version."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._rows: SizedCache[pa.Table] = SizedCache(lambda rows: rows.nbytes)
        self._last_read: dict[Hashable, pa.Table] = {}
        """Kept even if it is larger than the cache, since reading it again for each new caller would cost more."""

    async def load(self, resource: Resource) -> MappingTable | None:
        """Load a mapping table. It asks the catalog every time, so that a commit takes effect at once."""
        loaded = await self._tables.load(resource, for_reading=True)
        if loaded is None:
            return None
        table = loaded.table
        if table.read_restrictions:
            raise Refusal(f"The catalog sets read-restrictions on the proxy's own read of the mapping table {resource}")
        check_readable(table)
        keys = ("location", "current-snapshot-id", "current-schema-id")
        version = repr([table.uuid, *(table.metadata.get(key) for key in keys)])
        read = partial(self._read, resource, self._tables.source(loaded), version)
        return MappingTable(version, file_schema(table, None), read)

    def _read(self, resource: Resource, source: Source, version: str, columns: Sequence[str]) -> pa.Table:
        key = (resource, version, *columns)

        def read() -> pa.Table:
            if (rows := self._last_read.get(key)) is None:
                self._last_read = {key: (rows := read_table(source, columns))}
            return rows

        return self._rows.load(key, read)


@dataclass(frozen=True)
class MappingUse:
    """One table of one subquery of one policy."""

    restriction: Restriction
    warehouse: str | None
    subquery: Exists
    position: int

    @property
    def table(self) -> Name:
        """The table's name, as the policy spells it."""
        return self.subquery.tables[self.position]

    def reads(self, resource: Resource) -> bool:
        """Whether the subquery reads this table, under any spelling of its name."""
        is_here = not (self.warehouse and resource.warehouse) or (
            fold_case(self.warehouse) == fold_case(resource.warehouse)
        )
        return is_here and resource.kind == "table" and loose_name(self.table) == loose_name(resource.name)


def mapping_uses(policies: Revision) -> tuple[MappingUse, ...]:
    """The subqueries of enforced policies, from every plugin that can list its own."""
    # From the plugins, which while a reload is held back are those of every revision in force.
    plugins = (running.plugin for running in policies.plugins)
    rules = (rule for plugin in plugins if isinstance(plugin, Inventoried) for rule in plugin.inventory().rules)
    attached = dict.fromkeys((rule.restriction, rule.warehouse) for rule in rules)
    return tuple(
        MappingUse(restriction, warehouse, subquery, position)
        for restriction, warehouse in attached
        if restriction and not restriction.shadow
        for subquery in subqueries_of(expression_of(restriction))
        for position in range(len(subquery.tables))
    )
