"""Writes Ranger's masks and row filters. Ranger uses the first item that matches a caller, and so does a CASE.

Macros become functions of the caller, whose values are bound where Ranger would paste them in.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from sqlglot import Token, TokenType, exp

from iceveil.api import Dialect, Name
from iceveil_plugins.importers.draft import EVERYONE, Draft, Grantee, Section, Untranslatable
from iceveil_plugins.importers.ranger.export import (
    ANY,
    OWNER,
    Item,
    Scope,
    covers,
    overlap,
    part_pattern,
    table_pattern,
)
from iceveil_plugins.importers.sql_text import (
    STRINGS,
    Edit,
    edited,
    mapping_tables,
    parse,
    quote_name,
    quote_text,
    replacing,
    tidy,
    tokenize,
)

# What Ranger's service definitions make of each mask type. Trino's own leave other scripts, other lines and short
# values in clear, so these differ from them there.
_MASKS = {
    "hive": {
        "MASK": "mask(val)",
        "MASK_SHOW_LAST_4": "mask_show_last_n(val, 4, 'x', 'x', 'x', -1, '1')",
        "MASK_SHOW_FIRST_4": "mask_show_first_n(val, 4, 'x', 'x', 'x', -1, '1')",
        "MASK_HASH": "mask_hash(val)",
        "MASK_DATE_SHOW_YEAR": "mask(val, 'x', 'x', 'x', -1, '1', 1, 0, -1)",
    },
    "trino": {
        "MASK": r"regexp_replace(regexp_replace(regexp_replace(val, '\p{Lu}', 'X'), "
        r"'[^\P{L}X]|\p{M}', 'x'), '\p{N}', '0')",
        "MASK_SHOW_LAST_4": "lpad(IF(length(val) > 4, substr(val, -4), ''), length(val), 'X')",
        "MASK_SHOW_FIRST_4": "rpad(IF(length(val) > 4, substr(val, 1, 4), ''), length(val), 'X')",
        "MASK_HASH": "to_hex(sha256(to_utf8(val)))",
        "MASK_DATE_SHOW_YEAR": "date_trunc('year', val)",
    },
}
_CAST_TO_OWN_TYPE = re.compile(r"(?is)cast\s*\((.*)\s+as\s+\{type\}\s*\)")
_MACRO = re.compile(r"(\$\{\{.*?\}\}|\{USER\})")
_PLACEHOLDER = re.compile(r"iceveil_macro_(\d+)_")
_ATTRIBUTE = re.compile(
    r"""\$\{\{\s*(?:USER\.(?P<field>\w+)|GET_(?P<of>USER|UG)_ATTR(?P<quoted>_Q)?\(\s*['"](?P<name>\w+)['"]\s*\))\s*\}\}"""
)
_GROUPS = re.compile(r"\$\{\{\s*GET_UG_NAMES_Q\(\s*\)\s*\}\}")
# Under these alone, a test that is FALSE can only withhold rows; and under the next, so can a NULL.
_CONNECTIVES = (exp.And, exp.Or, exp.Paren)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.In)
_PASS_NULL_ON = (*_CONNECTIVES, *_COMPARISONS, exp.Not, exp.Like, exp.Concat)


def write_restrictions(section: Section, scopes: list[Scope], draft: Draft, warehouse: str | None) -> None:
    """Write one policy for each target, which is a pattern of tables and, for a mask, one of columns."""
    by_target: dict[Name, list[Scope]] = defaultdict(list)
    for scope in scopes:
        reason = scope.inexact or scope.policy.proviso or ("it excludes columns" if scope.excludes_columns else None)
        if reason and _items(scope):
            draft.refuse(scope.policy.line, f"{scope.policy.name}: {reason}", scope.patterns)
        elif _items(scope):
            columns = [(column,) for column in scope.columns or (ANY,)] if section == "masks" else [()]
            for table, column in product(scope.tables, columns):
                by_target[(*table, *column)].append(scope)
    wild = [target for target in by_target if any(ANY in part for part in target)]
    for target, own in by_target.items():
        others = [each for each in wild if each != target and overlap(each, target)]
        ranked = [(each, scope) for each in (target, *others) if covers(each, target) for scope in by_target[each]]
        # Ranger tries an overriding policy first, then one with fewer wildcards, and then goes by name.
        ranked.sort(key=lambda pair: (-pair[1].policy.policy_priority, _looseness(pair[0]), pair[1].policy.name))
        _write(section, target, own[0], [scope for _, scope in ranked], draft, warehouse)
        for other in others:
            names = f"{own[0].policy.name} overlaps {by_target[other][0].policy.name}"
            draft.note(own[0].policy.line, f"{names}; a caller whom both match may get less than in Ranger")


def _looseness(target: Name) -> tuple[int, int]:
    return sum(ANY in part for part in target), target.count(ANY)


def _items(scope: Scope) -> list[Item]:
    items = scope.policy.data_mask_policy_items + scope.policy.row_filter_policy_items
    return [item for item in items if item.subjects]


def _write(
    section: Section, target: Name, own: Scope, ranked: list[Scope], draft: Draft, warehouse: str | None
) -> None:
    table, dialect = table_pattern(target[:3]), own.dialect
    branches, otherwise = [], "val" if section == "masks" else "TRUE"
    line, name = own.policy.line, own.policy.name
    try:
        for scope, item in ((each, one) for each in ranked for one in _items(each)):
            line, name = item.line, scope.policy.name
            if scope.dialect != dialect:
                raise Untranslatable("a Hive policy and a Trino policy both apply; import one service")
            sql = _expression(item, target, dialect, warehouse)
            draft.check(sql, dialect)
            for tag in {each.expressions[0].name for each in _calls(sql, dialect, "user_tag", "user_has_tag")}:
                draft.note(line, f"{name} reads the caller's tag {tag}; set it under `users`, or from a claim")
            if _calls(sql, dialect, "is_role_in_session"):  # What the macro for their groups comes to.
                draft.note(line, f"{name} lists the caller's groups; here their roles match as well")
            if EVERYONE in item.subjects:
                otherwise = sql
                break
            branches.append(f"  WHEN {_matches(item.subjects, dialect)}\n    THEN {sql}\n")
        whole = f"CASE\n{''.join(branches)}  ELSE {otherwise}\nEND" if branches else otherwise
        place = {"table": table} | ({"column": part_pattern(target[3])} if section == "masks" else {})
        if whole not in ("val", "TRUE"):
            draft.attach(section, own.policy.name, own.policy.description, dialect, whole, [place])
    except Untranslatable as error:
        draft.refuse(line, f"{name}: {error}", [table])


def _matches(subjects: set[Grantee], dialect: Dialect) -> str:
    forms = {"roles": "is_role_in_session({})", "users": "current_user() = {}"}
    return " OR ".join(forms[who.kind].format(quote_text(who.name.strip('"'), dialect)) for who in sorted(subjects))


def _expression(item: Item, target: Name, dialect: Dialect, warehouse: str | None) -> str:
    mask = item.data_mask_info
    if item.conditions or (mask and mask.condition_expr.strip()):
        raise Untranslatable("its item has conditions")
    if OWNER in item.subjects:
        raise Untranslatable("it names {OWNER}, and iceveil knows no owners")
    if len(target) == 3:
        sql = item.row_filter_info.filter_expr if item.row_filter_info else ""
        return _own_sql(sql, target, dialect, warehouse) if sql.strip() else "TRUE"
    kind = mask.data_mask_type.upper() if mask else "none given"
    if mask and kind == "CUSTOM":
        uncast = _CAST_TO_OWN_TYPE.fullmatch(mask.value_expr.strip())
        sql = uncast[1] if uncast else mask.value_expr
        return _own_sql(sql, target, dialect, warehouse) if sql.strip() else "NULL"
    if (known := {"MASK_NULL": "NULL", "MASK_NONE": "val", **_MASKS[dialect]}.get(kind)) is None:
        raise Untranslatable(f"the mask type ({kind}) is not one of Ranger's own")
    return known


def _table_edits(sql: str, target: Name, dialect: Dialect, warehouse: str | None) -> Iterator[Edit]:
    for table in mapping_tables(parse(sql, dialect)):
        parts = [part.name.lower() for part in table.parts]
        catalog, *rest = [*target[: max(3 - len(parts), 0)], *parts]
        if ANY in rest[0]:
            raise Untranslatable(f"name the mapping table {table.name} with its schema")
        kept = [] if ANY in catalog or catalog in ("", (warehouse or "").lower()) else [catalog]
        yield replacing(table.parts, ".".join(quote_name(part, dialect) for part in (*kept, *rest)))


def _own_sql(sql: str, target: Name, dialect: Dialect, warehouse: str | None) -> str:
    """An author's SQL with its macros replaced and its mapping tables named in full."""
    is_filter = len(target) == 3
    if "iceveil_macro_" in sql:
        raise Untranslatable("it has the text iceveil_macro_, which the importer reserves")
    # Macros go first: one may hold quotes of its own.
    macros = _MACRO.findall(sql)
    numbers = iter(range(len(macros)))
    sql = _MACRO.sub(lambda _: f"iceveil_macro_{next(numbers)}_", sql)
    if macros:
        sql = edited(sql, _list_edits(sql, macros, dialect, is_filter))
        sql = edited(sql, _number_edits(sql, macros, dialect, is_filter))
    edits = [(word.start, word.end, new) for word in tokenize(sql, dialect) if (new := _word(word, macros, dialect))]
    sql = tidy(edited(sql, edits).replace("{col}", "val"), dialect)
    if re.search(r"\{type\}|iceveil_macro_", sql):
        raise Untranslatable("it has a macro in a place where iceveil cannot fill it in")
    sql = _guarded(sql, dialect, is_filter)
    return edited(sql, _table_edits(sql, target, dialect, warehouse))


def _calls(sql: str, dialect: Dialect, *names: str) -> list[exp.Anonymous]:
    return [each for each in parse(sql, dialect).find_all(exp.Anonymous) if each.name in names and each.expressions]


def _is_only_under(node: exp.Expr, kinds: tuple[type, ...]) -> bool:
    return node.parent is None or (isinstance(node.parent, kinds) and _is_only_under(node.parent, kinds))


def _parse_template(sql: str, dialect: Dialect) -> exp.Expr:
    # The same length keeps the offsets.
    return parse(sql.replace("{col}", "_col_").replace("{type}", "STRING"), dialect)


def _list_edits(sql: str, macros: list[str], dialect: Dialect, is_filter: bool) -> Iterator[Edit]:
    """Turn `column IN (macro)` into a test of the caller's values.

    With no value, Ranger's query fails and the test is FALSE, so it may stand only where that shows nothing more.
    """
    for test in _parse_template(sql, dialect).find_all(exp.In):
        item = test.expressions[0] if len(test.expressions) == 1 else None
        found = _PLACEHOLDER.fullmatch(item.sql()) if isinstance(item, exp.Column) else None
        if not (item and found and (opening := _list_test(macro := macros[int(found[1])], dialect))):
            continue
        is_plain = isinstance(test.this, exp.Column) and not test.args.get("negate")
        if not (is_filter and is_plain and _is_only_under(test, _CONNECTIVES)):
            raise Untranslatable(f"{macro} is a list, and is carried over only in a row filter's `column IN (…)`")
        start, end, _ = replacing(test.this.parts, "")
        after = (word for word in tokenize(sql, dialect) if word.start > end)
        closing = next(word for word in after if word.token_type == TokenType.R_PAREN)
        yield start, closing.end, f"{opening}{sql[start : end + 1]})"


def _list_test(macro: str, dialect: Dialect) -> str | None:
    """A call that tests a value against the macro's list, up to that last argument."""
    if _GROUPS.fullmatch(macro):
        return "is_role_in_session("
    found = _ATTRIBUTE.fullmatch(macro)
    if not found or (name := found["field"] or found["name"]) == "_name":
        return None
    # A group's attribute is not the user's own of that name.
    return f"user_has_tag({quote_text(f'group.{name}' if found['of'] == 'UG' else name, dialect)}, "


def _number_edits(sql: str, macros: list[str], dialect: Dialect, is_filter: bool) -> Iterator[Edit]:
    """Ranger pastes in an attribute without quotes as a number. A tag is text, in which '3' comes after '10'."""
    for column in _parse_template(sql, dialect).find_all(exp.Column):
        placeholder = _PLACEHOLDER.fullmatch(column.sql())
        found = _ATTRIBUTE.fullmatch(macros[int(placeholder[1])]) if placeholder else None
        if not found or found["quoted"] or "_name" in (found["field"], found["name"]):
            continue
        test = column.parent
        if not isinstance(test, (*_COMPARISONS, exp.Between)):
            raise Untranslatable(f"{found[0]} has no quotes, and is carried over so only as one side of a comparison")
        # Equal texts are equal numbers, so this test can only withhold rows.
        if not (is_filter and isinstance(test, exp.EQ) and _is_only_under(test, _CONNECTIVES)):
            yield replacing(column.parts, f"CAST({column.name} AS DECIMAL(38, 18))")


def _word(word: Token, macros: list[str], dialect: Dialect) -> str | None:
    """What replaces a token. In a string, the caller's value is joined on."""
    is_string = word.token_type in STRINGS
    if not is_string and word.text.lower() == "val":
        return quote_name(word.text, dialect)
    if is_string and "{col}" in word.text:
        raise Untranslatable("it has {col} inside a string")
    pieces = _PLACEHOLDER.split(word.text)
    # In a quoted name, a macro chooses a column.
    is_value = is_string or (pieces[::2] == ["", ""] and word.token_type != TokenType.IDENTIFIER)
    if len(pieces) == 1 or not is_value:
        return None
    terms = [
        _value(macros[int(piece)], dialect, is_string) if position % 2 else quote_text(piece, dialect)
        for position, piece in enumerate(pieces)
        if piece
    ]
    return terms[0] if len(terms) == 1 else f"concat({', '.join(terms)})"


def _value(macro: str, dialect: Dialect, in_string: bool) -> str:
    found = _ATTRIBUTE.fullmatch(macro)
    is_one = found and found["of"] != "UG" and not (found["quoted"] and in_string)
    name = (found["field"] or found["name"]) if found and is_one else None
    if macro == "{USER}" or name == "_name":
        return "current_user()"
    if not name:
        raise Untranslatable(f"the macro {macro} has no equal here; use user_tag, user_has_tag or is_role_in_session")
    return f"user_tag({quote_text(name, dialect)})"


def _guarded(sql: str, dialect: Dialect, is_filter: bool) -> str:
    """A missing attribute is empty in Ranger and NULL here, which must not lead to an ELSE that shows more."""
    # A cast gives NULL too, if the attribute is no number.
    values = [each.parent if isinstance(each.parent, exp.Cast) else each for each in _calls(sql, dialect, "user_tag")]
    unsafe = [each for each in values if not (is_filter and _is_only_under(each, _PASS_NULL_ON))]
    tests = sorted({f"{each.sql(dialect, normalize_functions=False)} IS NOT NULL" for each in unsafe})
    return f"CASE WHEN {' AND '.join(tests)} THEN {sql} END" if tests else sql
