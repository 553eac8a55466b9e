"""Lists every route that iceveil answers, and parses a path into one. Any other route is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache, reduce
from urllib.parse import unquote, unquote_plus

from iceveil.api import BadRequest, Name
from iceveil.catalog.errors import NotFound


class RouteKind(Enum):
    """What a route does, and so which gate it passes."""

    LOGIN = auto()
    CONFIG = auto()
    NAMES = auto()
    ROWS = auto()
    WRITE = auto()
    ACTION = auto()


_P = "/v1/{prefix}"
_N = _P + "/namespaces/{namespace}"
_T = _N + "/tables/{table}"
_V = _N + "/views/{view}"


class Operation(Enum):
    """Named by the specification's operation id, capitalised."""

    GetConfig = "GET", "/v1/config", RouteKind.CONFIG
    GetToken = "POST", "/v1/oauth/tokens", RouteKind.LOGIN
    ListNamespaces = "GET", _P + "/namespaces", RouteKind.NAMES
    CreateNamespace = "POST", _P + "/namespaces", RouteKind.WRITE
    LoadNamespaceMetadata = "GET", _N, RouteKind.NAMES
    NamespaceExists = "HEAD", _N, RouteKind.NAMES
    DropNamespace = "DELETE", _N, RouteKind.WRITE
    UpdateProperties = "POST", _N + "/properties", RouteKind.WRITE
    ListFunctions = "GET", _N + "/functions", RouteKind.NAMES
    LoadFunction = "GET", _N + "/functions/{function}", RouteKind.NAMES
    ListTables = "GET", _N + "/tables", RouteKind.NAMES
    CreateTable = "POST", _N + "/tables", RouteKind.WRITE
    RegisterTable = "POST", _N + "/register", RouteKind.WRITE
    LoadTable = "GET", _T, RouteKind.ROWS
    TableExists = "HEAD", _T, RouteKind.NAMES
    UpdateTable = "POST", _T, RouteKind.WRITE
    DropTable = "DELETE", _T, RouteKind.WRITE
    UnregisterTable = "POST", _T + "/unregister", RouteKind.WRITE
    LoadCredentials = "GET", _T + "/credentials", RouteKind.ROWS
    SignRequest = "POST", _T + "/sign", RouteKind.ROWS
    ReportMetrics = "POST", _T + "/metrics", RouteKind.NAMES
    PlanTableScan = "POST", _T + "/plan", RouteKind.ROWS
    FetchPlanningResult = "GET", _T + "/plan/{plan-id}", RouteKind.ROWS
    CancelPlanning = "DELETE", _T + "/plan/{plan-id}", RouteKind.ROWS
    FetchScanTasks = "POST", _T + "/tasks", RouteKind.ROWS
    RenameTable = "POST", _P + "/tables/rename", RouteKind.WRITE
    CommitTransaction = "POST", _P + "/transactions/commit", RouteKind.WRITE
    ListViews = "GET", _N + "/views", RouteKind.NAMES
    CreateView = "POST", _N + "/views", RouteKind.WRITE
    RegisterView = "POST", _N + "/register-view", RouteKind.WRITE
    LoadView = "GET", _V, RouteKind.NAMES
    ViewExists = "HEAD", _V, RouteKind.NAMES
    ReplaceView = "POST", _V, RouteKind.WRITE
    DropView = "DELETE", _V, RouteKind.WRITE
    RenameView = "POST", _P + "/views/rename", RouteKind.WRITE
    PluginAction = "POST", "/iceveil/v1/{plugin}/{action}", RouteKind.ACTION

    def __init__(self, method: str, template: str, access: RouteKind) -> None:
        self.method, self.template, self.access = method, template, access
        self.endpoint = f"{method} {template}"
        self.id = self.name  # Quicker to read than an enum's name.


@dataclass(frozen=True, slots=True)
class Route:
    """A parsed path."""

    operation: Operation
    prefix: Name
    parameters: Mapping[str, str]
    """Decoded, once."""
    alternative: "Route | None" = None
    """The same path with a longer prefix, which a prefix such as `catalogs/namespaces` makes possible."""


_MAX_PREFIX_SEGMENTS = 8
_CACHED_LENGTH = 256


def _regex(template: str) -> re.Pattern[str]:
    body = re.sub(r"\{(?!prefix)([a-z-]+)\}", lambda name: f"(?P<{name[1].replace('-', '_')}>[^/]+)", template)
    return re.compile(body.replace("/{prefix}", f"(?P<prefix>(?:/[^/]+){{0,{_MAX_PREFIX_SEGMENTS}}}?)"))


_REGEXES = [(operation, _regex(operation.template)) for operation in Operation]
_AMBIGUOUS = re.compile(r"[^\x21-\x7e]|[;#\\]|%(?![0-9a-fA-F]{2})")


def parse_route(method: str, raw_path: str) -> Route:
    """Parse a path as it was sent, without its query. Refuses an unknown or ambiguous one."""
    return (_parse if len(raw_path) <= _CACHED_LENGTH else _parse.__wrapped__)(method, raw_path)


@lru_cache(maxsize=4096)
def _parse(method: str, raw_path: str) -> Route:
    if _AMBIGUOUS.search(raw_path):
        raise BadRequest("The path holds a character that must be percent-encoded")
    matches = [
        (operation, match.groupdict())
        for operation, regex in _REGEXES
        if operation.method == method and (match := regex.fullmatch(raw_path))
    ]
    if not matches:
        raise NotFound(f"{method} {raw_path[:200]} is not a route of the Iceberg REST API, so iceveil refuses it")
    # A table may be called `namespaces`. The shortest prefix comes first, as it keeps the most of the path.
    readings = sorted((_route(*match) for match in matches), key=lambda route: len(route.prefix), reverse=True)
    return reduce(lambda longer, route: replace(route, alternative=longer), readings)


def _route(operation: Operation, groups: dict[str, str]) -> Route:
    try:
        prefix = tuple(unquote(part, errors="strict") for part in groups.pop("prefix", "").split("/")[1:])
        # Java writes a space as `+`, and every client writes a plus as %2B.
        return Route(operation, prefix, {name: unquote_plus(raw, errors="strict") for name, raw in groups.items()})
    except UnicodeDecodeError:
        raise BadRequest("The path is not UTF-8") from None
