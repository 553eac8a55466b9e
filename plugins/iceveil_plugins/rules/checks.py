"""Finds the mistakes in policies.yaml that its model cannot: across keys, in names, and in what YAML misreads.

The checks read the plain data and pass over what has the wrong shape, so that one run reports every problem.
Role and user names come from an identity provider and may hold nearly anything, so most are only warned of.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from typing import Any, get_args

import yaml

from iceveil.api import Dialect, ExpressionError, Problem, Rule, did_you_mean
from iceveil_plugins.rules.document import ANYONE, Policies, list_at, mapping_at, text_at, unquoted
from iceveil_plugins.rules.inventory import SECTIONS
from iceveil_plugins.rules.tags import Tags

_ATTACHED = ("masks", "row_filters", "hidden_columns")
_USER_MACRO = re.compile(r"\{(?:USER|OWNER)\}")
_USER_MACRO_HINT = "in SQL, write current_user() with no quotes; in a grant, u_{user}.*; elsewhere, name each user"
_COLUMN_TYPOS = (
    ("[,;]", "is read as one name: give each column an entry of its own"),
    (r"(?:^|\.)['`\[\u2018\u201c].*['`\]\u2019\u201d](?:$|\.)", "has quotes that are part of the name"),
    (r"[\x00-\x1f]", "holds a control character, which YAML makes of a backslash in double quotes"),
)
_SEPARATOR = re.compile(r"\s*[,;]\s*")
_DISTINGUISHED_NAME = re.compile(
    r"(?i)(?!.*,\s*dc=[^,]*,\s*(?:cn|uid)=)\w+=(?:\\.|[^,;\\])+(?:,\s*\w+=(?:\\.|[^,;\\])+)+"
)
_PADDING = re.compile(r"^[\s\u200b\u200e\u200f\u2060\ufeff]|[\s\u200b\u200e\u200f\u2060\ufeff]$")
_PROPERTIES = re.compile(r"(?:[&!]\S*\s+(?:#.*\s+)*)*")
_LINE_START = re.compile(r"([\r\n\x85\u2028\u2029])([ \t]*)(?=\S)")
_MARK = "\U0010fffd"  # For private use, so YAML and SQL take it for ordinary text.
_SQL_TEXT_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|/\*.*?\*/|--[^\n]*""", re.DOTALL)
_NAME_KEY = re.compile(r"(?:^|\.)(?:(?:(?:except_|primary_)?(?:roles|users)|inherits)\[\d+\]|column)$")
# Words and punctuation, whose first word could not go on from a whole expression.
_PROSE = re.compile(
    r"(?i)(?!(?:and|or|not|in|is|i?like|rlike|regexp|between|escape|when|then|else|where)\b)\w[\w\s.,:'\u2019()/-]*"
)
_USE_A_BLOCK = "write `expression: |` and put the SQL on the lines below, which YAML keeps as they are"


def find_problems(data: Any, file: str) -> list[Problem]:
    """Find role cycles, names used twice, and attachments and subjects that match nothing."""
    checks = (_role_cycles, _repeated_names, _loose_attachments, _empty_audiences, _subject_problems)
    return [problem for check in checks for problem in check(data, file)]


def find_warnings(data: Any, file: str) -> list[Problem]:
    """Find subjects and columns that probably match nothing."""
    checks = (_subject_warnings, _odd_columns, _user_macros, _odd_placeholders)
    return [problem for check in checks for problem in check(data, file)]


def find_idle_entries(policies: Policies, tags: Tags, unattached: Iterable[Rule], file: str) -> Iterator[Problem]:
    """Find the grants and roles that have expired, and the attachments to a tag that no column has."""
    ends = {f"grants[{index}]": grant.expires for index, grant in enumerate(policies.grants)}
    for name, user in policies.users.items():
        ends |= {
            f"users.{name}.roles[{i}]": held.expires for i, held in enumerate(user.roles) if not isinstance(held, str)
        }
    for key, expires in ends.items():
        if expires and expires <= datetime.now(UTC):
            yield Problem(file, f"{key}.expires", f"expired at {expires.isoformat()}", "renew or remove it")
    for rule in () if tags.missing else unattached:
        hint = did_you_mean(rule.tag or "", {each.tag for each in tags.placed})
        yield Problem(
            file, f"{SECTIONS[rule.kind]}.{rule.name}.attach", f"no column has the tag {rule.tag}", hint, rule.line
        )


def find_sql_problems(data: Any, file: str, check: Callable[[str, Dialect], None]) -> list[Problem]:
    """Find the expressions for which `check` raises."""

    def fault(sql: str, dialect: Any) -> str | None:
        try:
            if dialect in get_args(Dialect):  # The model reports any other.
                check(sql, dialect)
        except ExpressionError as error:
            return str(error)
        return None

    return [
        Problem(file, f"{section}.{name}.expression", message, _quoting_hint(sql))
        for section in ("masks", "row_filters")
        for name, policy in mapping_at(data, section).items()
        if (sql := text_at(policy, "expression")) and (message := fault(sql, policy.get("dialect", "iceveil")))
    ]


def _quoting_hint(sql: str) -> str | None:
    """In `expression: '***'`, the quotes are YAML's and never reach the SQL."""
    if _USER_MACRO.search(sql):
        return _USER_MACRO_HINT
    return f"""for the text itself, write "'{sql}'\"""" if re.fullmatch(r"[^\s'\"\\()]+", sql) else None


def _role_cycles(data: Any, file: str) -> Iterator[Problem]:
    parents = {
        name: [parent for parent in list_at(role, "inherits") if isinstance(parent, str)]
        for name, role in mapping_at(data, "roles").items()
    }
    while True:
        try:
            TopologicalSorter(parents).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
        else:
            return
        yield Problem(file, f"roles.{cycle[0]}.inherits", f"is a cycle: {' -> '.join(cycle)}", "remove one step")
        del parents[cycle[0]]


def _repeated_names(data: Any, file: str) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for section in ("denies", *_ATTACHED):
        for name in mapping_at(data, section):
            if first.setdefault(name, section) != section:
                hint = "rename one, so that refusals and audit records tell them apart"
                yield Problem(file, f"{section}.{name}", f"the name is also used in {first[name]}", hint)


def _empty_audiences(data: Any, file: str) -> Iterator[Problem]:
    """`roles: []` could mean nobody or everyone."""
    for section in _ATTACHED:
        for name, policy in mapping_at(data, section).items():
            is_given = isinstance(policy, dict) and ("roles" in policy or "users" in policy)
            if is_given and not (policy.get("roles") or policy.get("users")):
                yield Problem(file, f"{section}.{name}", "names nobody", "leave out `roles` and `users` for everyone")


def _user_macros(value: Any, file: str, key: str = "") -> Iterator[Problem]:
    if isinstance(value, dict):
        for name in (name for name in value if name not in ("description", "reason")):
            yield from _user_macros(value[name], file, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for position, each in enumerate(value):
            yield from _user_macros(each, file, f"{key}[{position}]")
    elif isinstance(value, str) and (macro := _USER_MACRO.search(value)):
        yield Problem(file, key, f"Ranger's macro {macro[0]} is plain text here", _USER_MACRO_HINT)


def _odd_placeholders(data: Any, file: str) -> Iterator[Problem]:
    for position, grant in enumerate(list_at(data, "grants")):
        for index, table in enumerate(list_at(grant, "tables")):
            if found := re.search(r"\{(?!(?:user|USER|OWNER)\}|tag:)[^}]*\}", re.sub('"[^"]*"', "_", str(table))):
                key, hint = f"grants[{position}].tables[{index}]", "the placeholders are {user} and {tag:NAME}"
                yield Problem(file, key, f"{found[0]} is matched letter for letter", hint)


def _loose_attachments(data: Any, file: str) -> Iterator[Problem]:
    tags = mapping_at(data, "column_tags")
    for tag in tags:
        if tags[tag] == []:
            yield Problem(file, f"column_tags.{tag}", "has no column", "add {table: sales.orders, column: email}")
    for section in _ATTACHED:
        for name, policy in mapping_at(data, section).items():
            key = f"{section}.{name}.attach"
            if isinstance(policy, dict) and policy.get("attach") == []:
                yield Problem(file, key, "is empty, so the policy protects nothing", "attach it, or remove it")
            for position, attachment in enumerate(list_at(policy, "attach")):
                if not (list_at(data, "tag_sources") and (text_at(attachment, "tag") or "") not in {"", *tags}):
                    yield from _attachment_problems(policy, attachment, tags, file, f"{key}[{position}]")


def _attachment_problems(policy: Any, attachment: Any, tags: dict[str, Any], file: str, key: str) -> Iterator[Problem]:
    tag = text_at(attachment, "tag")
    if tag and tag not in tags:
        hint = did_you_mean(tag, tags) or "declare it under column_tags"
        yield Problem(file, f"{key}.tag", f"there is no column tag {tag}", hint)
        return
    named = {text_at(policy, "warehouse"), text_at(attachment, "warehouse")}
    places = list_at(tags, tag or "") or [attachment]
    if all(len((named | {text_at(place, "warehouse")}) - {None}) > 1 for place in places):
        yield Problem(file, key, "names different warehouses, so it holds in none", "name the warehouse once")


def _odd_columns(data: Any, file: str) -> Iterator[Problem]:
    tags = mapping_at(data, "column_tags")
    lists = {f"column_tags.{tag}": list_at(tags, tag) for tag in tags}
    for section in _ATTACHED:
        lists |= {
            f"{section}.{name}.attach": list_at(each, "attach") for name, each in mapping_at(data, section).items()
        }
    hint = "if a part is really spelled so, put that part in double quotes"
    for key, places in lists.items():
        for position, column in enumerate(text_at(place, "column") or "" for place in places):
            for typo, message in _COLUMN_TYPOS:
                if re.search(typo, re.sub('"[^"]*"', "_", column)):
                    yield Problem(file, f"{key}[{position}].column", f"{column!r} {message}", hint)


@dataclass(frozen=True)
class _Use:
    kind: str
    """`roles` or `users`."""
    name: str
    key: str
    neighbours: list[Any]
    """The list that it stands in."""

    @property
    def is_denied(self) -> bool:
        """Whether a deny or restriction is for it, so that a typo would spare the real one."""
        return self.key.startswith(("denies.", "masks.", "row_filters.", "hidden_columns.")) and not re.search(
            r"\.except_(?:roles|users)\[\d+\]$", self.key
        )

    @property
    def is_membership(self) -> bool:
        return self.key.startswith(("roles.", "users."))


def _subject_problems(data: Any, file: str) -> Iterator[Problem]:
    """Find the role and user names that are surely mistakes."""
    return (Problem(file, use.key, *found) for use in _uses(data) if (found := _mistyped(use)))


def _subject_warnings(data: Any, file: str) -> Iterator[Problem]:
    """Find the names that may be mistakes, with at most one warning for each use of a name."""
    uses = list(_uses(data))
    known = {kind: {use.name for use in uses if use.kind == kind and not use.is_denied} for kind in ("roles", "users")}
    by_case = {(use.kind, use.name.casefold()): use.name for use in uses if not use.is_denied}
    denies_a_role = any(use.is_denied and use.kind == "roles" and use.name != ANYONE for use in uses)
    for use in uses:
        can_weaken = use.is_denied or (use.is_membership and denies_a_role)
        found = _padded(use) or _several(use, known[use.kind], can_weaken=can_weaken)
        if not found and use.is_denied and use.name not in known[use.kind]:
            found = _near_miss(use, known[use.kind], by_case.get((use.kind, use.name.casefold())))
        if found:
            yield Problem(file, use.key, *found)


def _uses(data: Any) -> Iterator[_Use]:
    for kind in ("roles", "users"):
        yield from (_Use(kind, name, f"{kind}.{name}", []) for name in mapping_at(data, kind))
    primary = list_at(data, "primary_roles")
    yield from (
        _Use("roles", name, f"primary_roles[{i}]", primary) for i, name in enumerate(primary) if isinstance(name, str)
    )
    entries = [(f"grants[{i}]", grant) for i, grant in enumerate(list_at(data, "grants"))]
    for section in ("roles", "users", "denies", "masks", "row_filters", "hidden_columns"):
        entries += [(f"{section}.{name}", entry) for name, entry in mapping_at(data, section).items()]
    for key, entry in entries:
        for field in ("roles", "users", "except_roles", "except_users", "inherits"):
            names, kind = list_at(entry, field), "users" if field.endswith("users") else "roles"
            for i, each in enumerate(names):
                if isinstance(name := text_at(each, "role") or each, str):
                    yield _Use(kind, name, f"{key}.{field}[{i}]", names)


def _mistyped(use: _Use) -> tuple[str, str] | None:
    name = use.name
    if re.search(r"[\x00-\x1f]", name):
        return f"{name!r} holds a control character", "YAML reads a backslash in double quotes; use single ones"
    if name.endswith((",", ";")):
        return f"{name!r} is read as one name, with its last character", "remove that"
    if not use.neighbours and re.search(r"\$\{.*\}", name):
        return "a reference is filled in only in a value, not in a key", "write the name itself"
    is_head = re.fullmatch(r"(?i)(?:cn|uid)=[^,]*", name)
    if is_head and any(re.fullmatch(r"(?i)(?:ou|dc)=[^,]*", str(each)) for each in use.neighbours):
        return "YAML splits this directory name at its commas", "put the whole name in quotes"
    return None


def _padded(use: _Use) -> tuple[str, str] | None:
    if _PADDING.search(use.name):
        return f"{use.name!r} starts or ends with a space or an invisible character", "remove it, unless it is meant"
    return None


def _several(use: _Use, known: set[str], *, can_weaken: bool) -> tuple[str, str] | None:
    pieces = _SEPARATOR.split(use.name)
    if len(pieces) == 1 or unquoted(use.name) != use.name or _DISTINGUISHED_NAME.fullmatch(use.name):
        return None
    if not can_weaken and known.isdisjoint(pieces):
        return None
    return f"{use.name!r} is read as one name", f"""list each name apart, or write '"{use.name}"' if it is one"""


def _near_miss(use: _Use, known: set[str], other_case: str | None) -> tuple[str, str] | None:
    """A denied name that the rest of the file does not use."""
    declare = f"if it is meant, declare it under `{use.kind}`"
    if other_case and other_case not in use.neighbours:
        return f"{use.name!r} is spelled {other_case!r} elsewhere, and letter case counts", f"change it; {declare}"
    if " " in use.name and known.issuperset(use.name.split()):
        return f"{use.name!r} is read as one name", f"put a comma between the names; {declare}"
    return None


def misreadings(key: str, source: str, rest_of_line: str) -> Iterator[tuple[str, str]]:
    """Report what YAML has surely misread, with a hint. `source` is the value as it stands in the file."""
    if not key.endswith(".expression"):
        return
    text = _PROPERTIES.sub("", source, count=1)
    if re.match(r"!\s", source):
        yield "YAML drops the ! at its start", "write NOT"
    escapes = re.findall(r"\\.", text) if text.startswith('"') else ()
    if escape := next((each for each in escapes if each[1] in "0abeLNP"), None):
        yield f"in double quotes, YAML turns {escape} into a control character", _USE_A_BLOCK
    if not all(map(_PROSE.fullmatch, _lines_in_comments(text))):
        yield "YAML joins these lines, so the -- comment would swallow the SQL after it", _USE_A_BLOCK
    if _is_plain(text) and rest_of_line.lstrip().startswith("#") and _ends_inside_quotes(text):
        yield "YAML takes the # inside the quotes for the start of a comment", _USE_A_BLOCK


def likely_misreadings(key: str, source: str, rest_of_line: str) -> Iterator[tuple[str, str]]:
    """Report what YAML may have misread. It may be meant: a YAML writer wraps long names and comments."""
    text = _PROPERTIES.sub("", source, count=1)
    if key.endswith(".expression"):
        if lines := _lines_in_comments(text):
            yield f"YAML joins these lines, so {lines[0]!r} is part of the -- comment before it", _USE_A_BLOCK
    elif _is_plain(text) and key.endswith("]") and _LINE_START.search(text):
        yield "runs over several lines, which YAML joins into one name", "give each name its own `- ` or comma"
    elif _is_plain(text) and _NAME_KEY.search(key) and re.match(r" #(?:\d|\s*$)", rest_of_line):
        hint = "put the whole name in quotes, or start a comment with `# ` and a word"
        yield f"YAML cuts the name after {text!r} and takes the # for the start of a comment", hint


def _is_plain(text: str) -> bool:
    return not text.startswith(("'", '"', "|", ">"))


def _lines_in_comments(text: str) -> list[str]:
    """The lines that YAML joins to a -- comment. Marks where each line starts, and sees where YAML puts the marks."""
    indents = [len(indent) - len(indent.lstrip(" ")) for _, indent in _LINE_START.findall(text)]
    if not indents or "--" not in text:
        return []
    marked = _LINE_START.sub(lambda start: f"{start[1]} {start[2][min(indents) :]}{_MARK}", text)
    # A block's own indentation number counts from its key, which is not here.
    sql = yaml.load(re.sub(r"^([|>])[-+0-9]*", r"\g<1>1", marked), yaml.BaseLoader)
    comments = (part for part in _SQL_TEXT_OR_COMMENT.findall(sql) if part.startswith("--"))
    joined = (line.strip() for comment in comments for line in comment.split(_MARK)[1:])
    return [line for line in joined if line and not line.startswith("--")]


def _ends_inside_quotes(sql: str) -> bool:
    return bool(re.search("['\"]", _SQL_TEXT_OR_COMMENT.sub("", sql)))
