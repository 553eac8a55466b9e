"""An iceveil policy plugin: in the chosen tables, rows from the last few days are for insiders only."""

from datetime import UTC, datetime, timedelta

from pydantic import Field, PositiveInt

from iceveil.api import AccessRequest, Decision, Options, Pattern, PolicyKind, Restriction, TablePattern


class EmbargoOptions(Options):
    tables: TablePattern
    date_column: str = Field(pattern=r"^\w+$")
    days: PositiveInt = 30
    insiders: frozenset[str] = frozenset()


class EmbargoPolicy:
    options_model = EmbargoOptions

    def __init__(self, options: EmbargoOptions) -> None:
        self._options = options
        self._tables = Pattern(options.tables)

    async def decide(self, request: AccessRequest) -> Decision:
        if request.resource.kind != "table" or not self._tables.matches(request.resource.name, any_case=True):
            return Decision()
        last_public_day = datetime.now(UTC).date() - timedelta(days=self._options.days)
        old_rows_only = Restriction(
            kind=PolicyKind.ROW_ACCESS_POLICY,
            name="embargo",
            expression=f"\"{self._options.date_column}\" <= DATE '{last_public_day}'",
            except_roles=self._options.insiders,
        )
        return Decision(restrictions=(old_rows_only,))
