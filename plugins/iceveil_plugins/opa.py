"""The `opa` policy plugin: asks an Open Policy Agent server the questions that Trino asks."""

import asyncio
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Annotated, Any, Generic, Self, TypeVar
from urllib.parse import quote, unquote

import orjson
from aiohttp import ClientError
from cachetools import TTLCache
from pydantic import AfterValidator, Field, model_validator
from sqlglot import TokenType, tokenize
from sqlglot.errors import TokenError

from iceveil.api import (
    AccessRequest,
    Change,
    Context,
    Decision,
    Duration,
    ExpressionError,
    Json,
    Name,
    Options,
    PolicyKind,
    Principal,
    Privilege,
    Refusal,
    Resource,
    Restriction,
    Table,
    Text,
    Unavailable,
    Url,
    fold_case,
    loose_name,
    walk_fields,
)

log = logging.getLogger(__name__)

DATA_API = "/v1/data/"
V = TypeVar("V")

_CALLS_AT_ONCE = 32
_REMEMBERED = 8192


def _rule_url(url: str) -> str:
    if not re.search(rf"{DATA_API}[^/?#]+(/[^/?#]+)+$", url):
        raise ValueError("must name a rule, as in http://127.0.0.1:8383/v1/data/trino/allow")
    return url


RuleUrl = Annotated[Url, AfterValidator(_rule_url)]


class OpaOptions(Options):
    uri: RuleUrl | None = None
    """Trino's `opa.policy.uri`, which allows operations. Without it, another plugin must grant."""
    row_filters_uri: RuleUrl | None = None
    """Trino's `opa.policy.row-filters-uri`."""
    column_masking_uri: RuleUrl | None = None
    """Trino's `opa.policy.column-masking-uri`, asked once for each column."""
    batch_column_masking_uri: RuleUrl | None = None
    """Trino's `opa.policy.batch-column-masking-uri`, asked once for a table. It overrides `column_masking_uri`."""
    catalog_name: Text | None = None
    """Trino's name for this catalog, sent as `catalogName`. Default: the warehouse, or else `iceberg`."""
    headers: dict[str, str] = Field({}, repr=False)
    """Sent with every call, such as `Authorization`."""
    timeout: Annotated[Duration, Field(gt=0)] = 5
    """The time for all the calls of one decision."""
    allow_renames: bool = False
    """Allow renaming tables and columns, although that can shed a filter or mask."""

    @property
    def restricts(self) -> bool:
        return bool(self.row_filters_uri or self.column_masking_uri or self.batch_column_masking_uri)

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not self.uri and not self.restricts:
            raise ValueError("needs at least one of uri, row_filters_uri, column_masking_uri, batch_column_masking_uri")
        return self


class SharedResults(Generic[V]):
    """A cache of asynchronous results. An entry's age counts from its request, and a failure is not kept."""

    def __init__(self, ttl: float, size: int) -> None:
        self._tasks: TTLCache[Hashable, asyncio.Task[V]] = TTLCache(size, ttl)
        self._running: set[asyncio.Task[V]] = set()

    async def get(self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, V]]) -> V:
        task = self._tasks.get(key)
        if task is None:
            task = self._tasks[key] = asyncio.create_task(compute())
            self._running.add(task)
            task.add_done_callback(lambda done: self._finish(key, done))
        # A caller who hangs up must not cancel the answer that others wait for.
        return await asyncio.shield(task)

    def _finish(self, key: Hashable, task: asyncio.Task[V]) -> None:
        self._running.discard(task)
        if (task.cancelled() or task.exception()) and self._tasks.get(key) is task:
            self._tasks.pop(key, None)

    async def drain(self) -> None:
        """Wait for the computations under way."""
        await asyncio.gather(*self._running, return_exceptions=True)


class OpaClient:
    """Queries OPA's data API, and checks that the rules exist.

    OPA answers a mistyped path, and any path while it has no policies, as it answers "no mask": with no result.
    """

    def __init__(self, options: OpaOptions, context: Context) -> None:
        self._context = context
        self._headers = {"Content-Type": "application/json", **options.headers}
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._seen_undefined: set[str] = set()
        self._module_ids: dict[str, str] = {}
        self._confirmed: SharedResults[None] = SharedResults(context.decision_ttl, size=1)
        self._calls = context.counter("opa_calls_total", "Calls to OPA.", ["outcome"])

    async def allows(self, url: str, principal: Principal, actions: Sequence[Json]) -> list[bool]:
        """Ask whether an operation is allowed.

        No result is a no. That is safe in itself, so the rule's existence is checked only now and then.
        """
        results = await self._ask_all(url, principal, actions)
        if None in results:
            await self._confirmed.get(url, lambda: self._confirm_rule(url))
        if not all(result is None or isinstance(result, bool) for result in results):
            raise malformed_result(url, "true or false")
        return [result is True for result in results]

    async def restrictions(self, url: str, principal: Principal, actions: Sequence[Json]) -> list[Any]:
        """Ask for row filters or masks.

        No result lifts a restriction, so it counts only if the rule was there just before.
        """
        if url not in self._seen_undefined:
            results = await self._ask_all(url, principal, actions)
            if any(result is not None for result in results):
                return results
            self._seen_undefined.add(url)
        await self._confirm_rule(url)
        return await self._ask_all(url, principal, actions)

    async def _ask_all(self, url: str, principal: Principal, actions: Sequence[Json]) -> list[Any]:
        context = {
            "identity": {"user": principal.user, "groups": sorted(principal.roles)},
            "softwareStack": {"trinoVersion": "UNKNOWN"},
        }
        calls = [asyncio.create_task(self._ask(url, {"context": context, "action": action})) for action in actions]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _ask(self, url: str, question: Json) -> Any:
        status, result = await self._call("POST", url, orjson.dumps({"input": question}))
        if status != 200:
            raise Unavailable(f"OPA answered {status} for the rule {rule_name(url)}")
        return result

    async def _confirm_rule(self, url: str) -> None:
        policies, path = url.rpartition(DATA_API)[0] + "/v1/policies", _rule_path(url)
        if url in self._module_ids:
            status, module = await self._call("GET", f"{policies}/{quote(self._module_ids[url], safe='')}")
            if status == 200 and path in _rule_paths(module):
                return
        status, modules = await self._call("GET", policies)
        if status != 200 or not isinstance(modules, list):
            raise Unavailable(
                f"The OPA rule {rule_name(url)} is undefined, and OPA would not list its policies ({status}) to show "
                "that it exists. Allow GET /v1/policies, or give the rule a default"
            )
        for module in modules:
            if path in _rule_paths(module):
                self._module_ids[url] = module["id"]
                return
        raise Unavailable(f"OPA has no rule {rule_name(url)}. Check the path, and that OPA has loaded its policies")

    async def _call(self, method: str, url: str, body: bytes | None = None) -> tuple[int, Any]:
        """The status, and the reply's `result` or None."""
        outcome = "failed"
        try:
            async with (
                self._slots,
                self._context.http.request(method, url, data=body, headers=self._headers, allow_redirects=False) as got,
            ):
                reply = orjson.loads(await got.read()) if got.status == 200 else {}
            if not isinstance(reply, dict):
                raise ValueError
            outcome = "answered" if got.status == 200 else outcome
            return got.status, reply.get("result")
        except ClientError as error:
            log.warning("A call to OPA failed: %s", type(error).__name__)
            raise Unavailable("OPA cannot be reached") from None
        except ValueError:
            raise Unavailable("OPA's answer is not a JSON object") from None
        finally:
            self._calls.labels(outcome).inc()


def malformed_result(url: str, expected: str) -> Unavailable:
    """Build the refusal for a result of the wrong shape."""
    return Unavailable(f"The OPA rule {rule_name(url)} must answer with {expected}")


def rule_name(url: str) -> str:
    """Convert a rule's URL to its Rego name, such as data.trino.allow."""
    return ".".join(_rule_path(url))


def _rule_path(url: str) -> Name:
    return ("data", *map(unquote, url.rpartition(DATA_API)[2].split("/")))


def _rule_paths(module: Json) -> Iterator[Name]:
    """The full path of each rule in a module's syntax tree, up to its first variable."""
    tree = module.get("ast") or {}
    for rule in tree.get("rules") or ():
        first, *rest = rule["head"].get("ref") or [{"value": rule["head"]["name"]}]
        terms = (*tree["package"]["path"], first, *takewhile(lambda term: term["type"] == "string", rest))
        if not rule["head"].get("args"):
            yield tuple(term["value"] for term in terms)


_TRINO_TYPES = {
    "int": "integer",
    "long": "bigint",
    "float": "real",
    "string": "varchar",
    "binary": "varbinary",
    "time": "time(6)",
    "timestamp": "timestamp(6)",
    "timestamptz": "timestamp(6) with time zone",
    "timestamp_ns": "timestamp(9)",
    "timestamptz_ns": "timestamp(9) with time zone",
}
Allows = Callable[[Sequence[Json]], Awaitable[list[bool]]]

_NAMESPACE = {Privilege.READ: ("FilterSchemas",), Privilege.MANAGE: ("CreateSchema", "DropSchema")}
_VIEW = {Privilege.READ: ("SelectFromColumns",), Privilege.MANAGE: ("CreateView", "DropView")}
# A commit can replace any row whatever it calls itself, and its keys read every column.
_WRITE = ("InsertIntoTable", "DeleteFromTable", "SelectFromColumns")
_NAME_ONLY = {
    Privilege.READ: ("FilterTables",),
    Privilege.WRITE: ("CreateTable", *_WRITE),
    Privilege.MANAGE: ("CreateTable",),
}
_TABLE = {
    Privilege.READ: ("SelectFromColumns",),
    Privilege.WRITE: _WRITE,
    Privilege.MANAGE: ("DropTable", "AddColumn", "AlterColumn", "DropColumn", "RenameColumn", "SetTableProperties"),
}
_DEPENDS_ON_IDENTITY = re.compile(r"\b(select|table|current_user|current_groups|current_role)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TrinoColumn:
    name: str
    trino_name: str
    trino_type: str


def columns_of(table: Table) -> list[TrinoColumn]:
    """List the current columns, then those that only older schemas have: an old snapshot still shows them."""
    columns: dict[str, TrinoColumn] = {}
    for schema in (table.schema, *reversed(table.schemas)):
        for field in schema["fields"]:
            name = fold_case(field["name"])
            if name not in columns:
                columns[name] = TrinoColumn(field["name"], name, trino_type(field["type"]))
    return list(columns.values())


def trino_type(kind: str | Json) -> str:
    """Convert an Iceberg type to Trino's name for it."""
    if isinstance(kind, str):
        return "varbinary" if kind.startswith("fixed") else _TRINO_TYPES.get(kind, kind.replace(" ", ""))
    if kind["type"] == "list":
        return f"array({trino_type(kind['element'])})"
    if kind["type"] == "map":
        return f"map({trino_type(kind['key'])}, {trino_type(kind['value'])})"
    return "row(" + ", ".join(f"{field['name']} {trino_type(field['type'])}" for field in kind["fields"]) + ")"


def renames_a_column(table: Table, updates: Iterable[Json]) -> bool:
    """Whether the commit gives a field a new name, or forgets a name that a remaining field once had."""
    added: list[Json] = []
    removed: list[int] = []
    for update in updates:
        action = fold_case(update["action"])
        if action == "add-schema":
            added.append(update["schema"])
        elif action == "remove-schemas":
            removed.extend(update["schema-ids"])
    before, arriving = _names(table.schemas), _names(added)
    # An added schema keeps no name alive: a catalog may give it the id of an equal one that is being removed.
    staying = _names(schema for schema in table.schemas if schema.get("schema-id") not in removed)
    # Reviving an id that no schema has any more counts too: its values are still in the files.
    last_id = max([table.metadata.get("last-column-id", 0), *(field_id for field_id, _ in before)])
    old_fields = {field_id for field_id, _ in staying | arriving if field_id <= last_id}
    return any(field_id in old_fields for field_id, _ in (arriving - before) | (before - staying))


def _names(schemas: Iterable[Json]) -> set[tuple[int, Name]]:
    return {(field.id, tuple(map(fold_case, field.path))) for schema in schemas for field in walk_fields(schema)}


async def ask_grants(allows: Allows, request: AccessRequest, names: Json, columns: Sequence[TrinoColumn]) -> Decision:
    """Ask OPA for the caller's privileges, and for the columns to hide if they may select only some."""
    by_kind = {"namespace": _NAMESPACE, "view": _VIEW, "table": _TABLE if request.table else _NAME_ONLY}
    needs = {p: needed for p, needed in by_kind[request.resource.kind].items() if p in request.privileges}

    async def allowed_of(operations: set[str]) -> set[str]:
        answers = await allows([_action(operation, names, columns) for operation in operations])
        return {operation for operation, answer in zip(operations, answers, strict=True) if answer}

    # Most callers fail a privilege's first operation, and are spared the questions about the rest.
    allowed = await allowed_of({"AccessCatalog", *(needed[0] for needed in needs.values())})
    if "AccessCatalog" not in allowed:
        return Decision()
    allowed |= await allowed_of({op for needed in needs.values() if needed[0] in allowed for op in needed} - allowed)
    privileges = frozenset(privilege for privilege, needed in needs.items() if allowed.issuperset(needed))
    if Privilege.READ in needs.keys() - privileges and (visible := await _selectable(allows, names, columns)):
        hidden = tuple(
            Restriction(kind=PolicyKind.HIDDEN_COLUMN, name="opa.select_from_columns", column=(column.name,))
            for column in columns
            if column not in visible
        )
        return Decision(privileges=privileges | {Privilege.READ}, restrictions=hidden)
    return Decision(privileges=privileges)


async def _selectable(allows: Allows, names: Json, columns: Sequence[TrinoColumn]) -> list[TrinoColumn]:
    """The columns that may be selected each alone and all together."""

    async def may_select(*groups: Sequence[TrinoColumn]) -> list[bool]:
        return await allows([_action("SelectFromColumns", names, group) for group in groups])

    # Whoever may not even count the rows is spared a question for each column.
    if len(columns) < 2 or not all(await may_select(())):
        return []
    alone = await may_select(*([column] for column in columns))
    visible = [column for column, answer in zip(columns, alone, strict=True) if answer]
    return visible if visible and all(await may_select(visible)) else []


def _action(operation: str, names: Json, columns: Sequence[TrinoColumn]) -> Json:
    if operation == "AccessCatalog":
        return {"operation": operation, "resource": {"catalog": {"name": names["catalogName"]}}}
    if operation == "SelectFromColumns":
        names = {**names, "columns": [column.trino_name for column in columns]}
    return {"operation": operation, "resource": {"table" if "tableName" in names else "schema": names}}


async def ask_restrictions(
    client: OpaClient, options: OpaOptions, request: AccessRequest, names: Json, columns: Sequence[TrinoColumn]
) -> list[Restriction]:
    """Ask OPA for the table's row filters, and for its masks with one call in all or one for each column."""
    who, kind, found = request.principal, request.resource.kind, []
    may_be_created = kind == "table" and Privilege.MANAGE in request.privileges
    if (url := options.row_filters_uri) and (request.table or may_be_created or kind == "view"):
        (result,) = await client.restrictions(url, who, [{"operation": "GetRowFilters", "resource": {"table": names}}])
        found += [_restriction(url, who, names, answer, None) for answer in _as_list(url, result)]
    resources = [{"column": {**names, "columnName": c.trino_name, "columnType": c.trino_type}} for c in columns]
    if columns and (url := options.batch_column_masking_uri):
        (result,) = await client.restrictions(url, who, [{"operation": "GetColumnMask", "filterResources": resources}])
        masks = _by_column(url, result, len(columns))
        found += [_restriction(url, who, names, masks[index], columns[index]) for index in sorted(masks)]
    elif columns and (url := options.column_masking_uri):
        actions = [{"operation": "GetColumnMask", "resource": resource} for resource in resources]
        answers = zip(await client.restrictions(url, who, actions), columns, strict=True)
        found += [_restriction(url, who, names, answer, column) for answer, column in answers if answer is not None]
    return found


def _by_column(url: str, result: Any, count: int) -> dict[int, Any]:
    """The masks in the batch rule's result, by the position of their column."""
    masks: dict[int, Any] = {}
    for answer in _as_list(url, result):
        index = answer.get("index") if isinstance(answer, dict) else None
        if type(index) is not int or not 0 <= index < count or index in masks:
            expected = 'at most one {"index", "viewExpression"} for each column that it was asked about'
            raise malformed_result(url, expected)
        masks[index] = answer.get("viewExpression")
    return masks


def _as_list(url: str, result: Any) -> list[Any]:
    if result is not None and not isinstance(result, list):
        raise malformed_result(url, "a list")
    return result or []


def _restriction(url: str, principal: Principal, names: Json, answer: Any, column: TrinoColumn | None) -> Restriction:
    expression = answer.get("expression") if isinstance(answer, dict) else None
    if not isinstance(expression, str):
        raise malformed_result(url, 'SQL as {"expression": "..."}')
    if answer.get("identity") not in (None, principal.user) and _DEPENDS_ON_IDENTITY.search(expression):
        raise Refusal(f"The OPA rule {rule_name(url)} wants SQL run under another identity, which is not supported")
    return Restriction(
        kind=PolicyKind.MASKING_POLICY if column else PolicyKind.ROW_ACCESS_POLICY,
        name=rule_name(url),
        expression=without_catalog(expression, names["catalogName"]),
        dialect="trino",
        column=(column.name,) if column else None,
    )


def without_catalog(sql: str, catalog: str) -> str:
    """Turn `FROM catalog.schema.table` into `FROM schema.table`. Another catalog's table stays, and is not found."""
    try:
        tokens = tokenize(sql) if "select" in sql.lower() else []
    except TokenError:
        return sql  # The core refuses it.
    kinds = [token.token_type for token in tokens]
    opened: list[int] = []
    kept, start = [], 0
    for at, kind in enumerate(kinds):
        if kind == TokenType.L_PAREN:
            opened.append(at)
        elif kind == TokenType.R_PAREN:
            opened = opened[:-1]
        # Not the FROM of EXTRACT, SUBSTRING, TRIM or IS DISTINCT FROM.
        elif kind == TokenType.FROM and opened and kinds[opened[-1] + 1] == TokenType.SELECT:
            has_three_parts = kinds[at + 2 : at + 5 : 2] == [TokenType.DOT] * 2 and kinds[at - 1] != TokenType.DISTINCT
            if has_three_parts and fold_case(tokens[at + 1].text) == fold_case(catalog):
                kept.append(sql[start : tokens[at].end + 1] + " ")
                start = tokens[at + 2].end + 1
    return "".join((*kept, sql[start:]))


class OpaPolicy:
    """Decides grants, row filters and masks by asking OPA."""

    options_model = OpaOptions

    def __init__(self, options: OpaOptions) -> None:
        self._options = options

    async def start(self, context: Context) -> None:
        self._context = context
        self._client = OpaClient(self._options, context)
        self._decisions: SharedResults[Decision] = SharedResults(context.decision_ttl, _REMEMBERED)

    async def close(self) -> None:
        await self._decisions.drain()

    async def decide(self, request: AccessRequest) -> Decision:
        schemas = request.table and hashlib.sha256(orjson.dumps([request.table.schema, request.table.schemas])).digest()
        key = (request.principal.user, request.principal.roles, request.resource, request.privileges, schemas)
        return await self._decisions.get(key, lambda: self._ask(request))

    async def review(self, change: Change) -> None:
        """Refuse the renames that could lose a filter or mask.

        OPA tells only this caller's filters and masks, so what a rename would lose for others is unknown.
        """
        if change.kind == "rename" and change.destination:
            self._check_renames_are_on(f"{change.resource} cannot be renamed")
            await self._ask_rename(change.principal, change.resource, change.destination)
        elif change.kind == "commit" and change.table and renames_a_column(change.table, change.body["updates"]):
            self._check_renames_are_on(f"The columns of {change.resource} cannot be renamed")

    def _check_renames_are_on(self, what: str) -> None:
        if not self._options.allow_renames:
            raise Refusal(f"{what}: OPA's rules go by name and might stop applying. See the option allow_renames")

    async def _ask_rename(self, principal: Principal, source: Resource, destination: Resource) -> None:
        if self._options.uri:
            actions = [
                {"operation": "RenameTable", "resource": {"table": old}, "targetResource": {"table": new}}
                for old in self._spellings(source)
                for new in self._spellings(destination)
            ]
            async with self._deadline():
                if not all(await self._client.allows(self._options.uri, principal, actions)):
                    raise Refusal(f"OPA does not allow RenameTable from {source} to {destination}")

    async def _ask(self, request: AccessRequest) -> Decision:
        columns = columns_of(request.table) if request.table else []
        async with self._deadline():
            answers = [await self._ask_about(request, names, columns) for names in self._spellings(request.resource)]
        restrictions = tuple(dict.fromkeys(r for answer in answers for r in answer.restrictions))
        if restrictions:
            await asyncio.to_thread(self._check_sql, restrictions)
        privileges = frozenset.intersection(*(answer.privileges for answer in answers))
        return Decision(privileges=privileges, restrictions=restrictions)

    async def _ask_about(self, request: AccessRequest, names: Json, columns: Sequence[TrinoColumn]) -> Decision:
        options, client, principal = self._options, self._client, request.principal
        granted = Decision()
        if options.uri:
            granted = await ask_grants(partial(client.allows, options.uri, principal), request, names, columns)
        found = await ask_restrictions(client, options, request, names, columns)
        return Decision(privileges=granted.privileges, restrictions=(*granted.restrictions, *found))

    def _spellings(self, resource: Resource) -> list[Json]:
        """In lower case, as Trino sends names, and in each other form that differs: no spelling may get more."""
        loose = loose_name((*resource.name, "") if resource.kind == "namespace" else resource.name)
        catalog = {"catalogName": self._options.catalog_name or resource.warehouse or "iceberg"}
        return [
            catalog | {"schemaName": ".".join(name)}
            if resource.kind == "namespace"
            else catalog | {"schemaName": ".".join(name[:-1]), "tableName": name[-1]}
            for name in dict.fromkeys((tuple(map(fold_case, resource.name)), resource.name, loose))
            if name
        ]

    def _check_sql(self, restrictions: Sequence[Restriction]) -> None:
        for restriction in restrictions:
            try:
                if restriction.expression is not None:
                    self._context.check_expression(restriction.expression, "trino")
            except ExpressionError:
                # Not the error's text: it may quote a literal of the filter.
                what = f"mask for {restriction.column[0]}" if restriction.column else "row filter"
                raise Refusal(f"iceveil cannot run the {what} from the OPA rule {restriction.name}") from None

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._options.timeout):
                yield
        except TimeoutError:
            raise Unavailable(f"OPA did not answer within {self._options.timeout:g}s") from None
