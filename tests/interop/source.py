"""The truth that governed reads are held to: Spark, reading and writing the catalog with no proxy between."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from iceveil.api import parse_name
from tests.interop.stack.spark import Spark
from tests.interop.zoo import BY_NAME, Table, create, insert

CATALOG = "direct"


@dataclass(frozen=True)
class Source:
    spark: Spark
    disk: Path
    built: set[str] = field(default_factory=set)

    def table(self, name: str) -> Table:
        """A table of the zoo, written on first use. Tests share these, and so leave them unchanged."""
        if name not in self.built:
            self.write(BY_NAME[name])
            self.built.add(name)
        return BY_NAME[name]

    def scratch(self, *steps) -> Table:
        """A new table under the usual policy, for one test to change."""
        return self.write(Table(f"t{uuid.uuid4().hex}", list(steps or (create(), insert(0, 8))), namespace="scratch"))

    def write(self, table: Table) -> Table:
        """Run a table's steps."""
        name = table.sql_name(CATALOG)
        self.spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {CATALOG}.`{table.namespace}`")
        for step in table.steps:
            if isinstance(step, tuple):
                self.spark.worker.call(step[0], name, *step[1:])
                continue
            if table.on_disk:
                step = step.replace("USING iceberg", "USING iceberg LOCATION '{location}'")
            self.spark.sql(step.format(t=name, catalog=CATALOG, location=f"file:{self.disk}/{table.name}"))
        return table

    def raw(self, table: Table, query: str = "SELECT * FROM {t}") -> list[dict]:
        """What an exempt caller must get."""
        return self.spark.sql(query.format(t=table.sql_name(CATALOG)))

    def governed(self, table: Table, query: str = "SELECT * FROM {t}", **which) -> list[dict]:
        """What a restricted caller must get."""
        return self.spark.sql(query.format(t=self.governed_view(table, **which)))

    def governed_view(self, table: Table, *, suffix: str = "", options: dict | None = None) -> str:
        """A view in which Spark applies the policy. `suffix` follows the table's name; `options` are a reader's."""
        view = f"governed_{uuid.uuid4().hex}"
        masks = {parse_name(column): mask for column, mask in table.masks.items()}
        relation = table.sql_name(CATALOG) + suffix
        self.spark.worker.call("define_governed_view", view, relation, options or {}, table.row_filter, masks)
        return view

    def snapshots(self, table: Table) -> list[int]:
        """The ids of the main branch's snapshots, oldest first."""
        return [row["snapshot_id"] for row in self.raw(table, "SELECT * FROM {t}.history ORDER BY made_current_at")]
