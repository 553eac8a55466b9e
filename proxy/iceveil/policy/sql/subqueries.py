"""Turns subqueries into look-ups that one read of the mapping tables can settle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlglot import exp

from iceveil.api import ExpressionError
from iceveil.policy.sql.grammar import allow_only, dotted_name, unsupported
from iceveil.policy.sql.render import render
from iceveil.policy.tree import (
    NULL,
    TRUE,
    UNPLACED,
    VARIANT,
    Call,
    ColumnReference,
    Exists,
    Node,
    Value,
    call,
    first_names,
    literal,
    operands,
    rewrite,
    walk,
)

Convert = Callable[[exp.Expr], Node]
_FORM = "a subquery has the form SELECT [DISTINCT] value FROM namespace.table [alias] [JOIN ... ON ...] [WHERE ...]"
_MOST_ALTERNATIVES = 16
_MOST_NESTED = 3


@dataclass(frozen=True)
class _Query:
    source: Exists
    """Its tables alone."""
    terms: tuple[Node, ...]

    def without_prefix(self, node: Node) -> Node:
        """A column without its mapping table's alias or name; any other node as it is."""
        found = self.source.qualified(node.path) if isinstance(node, ColumnReference) else []
        return ColumnReference(found[0][1]) if found else node

    def inner(self, node: Node) -> Node:
        """The node, which is to read a mapping table's row."""
        if any(isinstance(part, Value) for part in walk(node)):
            raise ExpressionError("in a subquery, val can only be compared with a column, as in m.id = val")
        if _depth(node) >= _MOST_NESTED:
            raise ExpressionError(f"subqueries are nested more than {_MOST_NESTED} deep; use JOIN")
        return node

    def sides(self, node: Node) -> set[bool]:
        """For each column that the node reads, whether it has a mapping table's alias."""
        return {self.without_prefix(part) != part for part in walk(node) if isinstance(part, ColumnReference | Value)}

    def is_unplaced(self, node: Node) -> bool:
        """Whether the node is an equality of columns, none of which has the alias."""
        return isinstance(node, Call) and node.name == "=" and all(self.sides(arg) == {False} for arg in node.args)

    def may_read_both(self, node: Node) -> bool:
        return len(self.sides(node)) == 2 or any(map(self.is_unplaced, walk(node)))


def _depth(node: Node) -> int:
    return max((1 + max(map(_depth, part.inner)) for part in walk(node) if isinstance(part, Exists)), default=0)


def exists(select: exp.Expr, convert: Convert) -> Node:
    """Convert `EXISTS (select)` to the expression tree."""
    query = _read(select, convert)
    # Only to refuse an aggregate, with which there is always a row.
    for each in (each for each in select.expressions if not isinstance(each, exp.Star)):
        convert(each.unalias())
    return _look_up(query)


def scalar(select: exp.Expr, convert: Convert) -> Node:
    """Convert `(select)` where it stands for one value."""
    query = _read(select, convert)
    value, aggregate = _selected(select, "it must select one value"), None
    if (
        isinstance(value, exp.Anonymous)
        and value.name.lower() in ("max", "min", "count")
        and len(value.expressions) == 1
    ):
        value, aggregate = value.expressions[0], value.name.lower()
    selected = TRUE if aggregate == "count" and isinstance(value, exp.Star) else query.inner(convert(value))
    found, *others = operands(_look_up(query), "OR")
    if others or not isinstance(found, Exists):
        raise unsupported(select, "a subquery that stands for one value cannot have an OR that reads both tables")
    found = replace(found, selected=(selected,), aggregate=aggregate)
    return call("coalesce", found, literal(0)) if aggregate == "count" else found


def _selected(select: exp.Expr, hint: str) -> exp.Expr:
    if len(select.expressions) != 1 or isinstance(select.expressions[0], exp.Star):
        raise unsupported(select, hint)
    value: exp.Expr = select.expressions[0].unalias()
    return value


def in_subquery(value: Node, select: exp.Expr, convert: Convert) -> Node:
    """Convert `value IN (select)`, with SQL's rule that a NULL on either side makes a miss unknown."""
    query = _read(select, convert)
    key = query.inner(convert(_selected(select, "IN needs one selected value; use EXISTS to match on several")))
    found = _look_up(query, pairs=((key, value),))
    has_null = _look_up(query, where=(call("IS NULL", key),))
    unknown = call("OR", has_null, call("AND", call("IS NULL", value), _look_up(query)))
    return call("OR", found, call("AND", NULL, unknown))


def in_array_agg(value: Node, array: exp.Subquery, convert: Convert) -> Node:
    """Whether `(SELECT array_agg(…) …)` has the value. The array holds no NULL, so only a NULL value is unknown."""
    select: exp.Expr = array
    while isinstance(select, exp.Subquery):
        allow_only(select, "this")
        select = select.this
    query, hint = _read(select, convert), "a subquery that stands for an array must select array_agg of one value"
    total = _selected(select, hint)
    items = total.expressions if isinstance(total, exp.Anonymous) and total.name.lower() == "array_agg" else []
    if len(items) == 1 and isinstance(items[0], exp.Distinct):
        allow_only(items[0], "expressions")
        items = items[0].expressions
    if len(items) != 1:
        raise unsupported(select, hint)
    key = call(VARIANT, query.inner(convert(items[0])))
    found = _look_up(query, pairs=((key, value),))
    return call("OR", found, call("AND", NULL, call("IS NULL", value)))


def _read(select: exp.Expr, convert: Convert) -> _Query:
    source = select.args.get("from_")
    if not isinstance(select, exp.Select) or source is None or not isinstance(source.this, exp.Table):
        raise unsupported(select, _FORM)
    allow_only(select, "expressions", "from_", "joins", "where", "distinct", hint=_FORM)
    joins = select.args.get("joins") or []
    for join in joins:
        allow_only(join, "this", "on", "kind", hint="only an inner JOIN with ON is")
        if join.kind not in ("", "INNER") or not isinstance(join.this, exp.Table):
            raise unsupported(join, "only an inner JOIN of a table is")
    tables = [source.this, *(join.this for join in joins)]
    for clause in (select.args.get("distinct"), *(table.args.get("alias") for table in tables)):
        if clause is not None:
            allow_only(clause, "this", hint=_FORM)
    first, *joined = names = list(map(dotted_name, tables))
    if short := next((name for name in names if len(name) < 2), None):
        raise ExpressionError(f"name the mapping table {short[0]} with its namespace")
    where = select.args.get("where")
    conditions = filter(None, (*(join.args.get("on") for join in joins), where and where.this))
    terms = tuple(term for each in conditions for term in operands(convert(each), "AND"))
    return _Query(Exists(first, TRUE, joined=tuple(joined), aliases=tuple(table.alias for table in tables)), terms)


def _look_up(query: _Query, where: tuple[Node, ...] = (), pairs: tuple[tuple[Node, Node], ...] = ()) -> Node:
    look_ups = []
    for alternative in _alternatives(query, query.terms):
        split = [(term, _correlation(query, term)) for term in alternative]
        own = [_own_term(query, term) for term, pair in split if pair is None]
        correlated = [pair for _, pair in split if pair is not None]
        # Nobody means m.region = region as a comparison of a column with itself.
        bare = (first_names(arg) - first_names(rewrite(key, query.without_prefix)) for key, arg in correlated)
        bare_names = tuple(sorted(name for names in bare for name in names))
        keys, args = (tuple(pair[side] for pair in (*pairs, *correlated)) for side in (0, 1))
        look_ups.append(
            replace(query.source, where=call("AND", TRUE, *where, *own), keys=keys, args=args, bare_names=bare_names)
        )
    return call("OR", *look_ups)


def _alternatives(query: _Query, terms: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    """Multiply out each OR that reads both tables: a row passes A AND (B OR C) if it passes A AND B or A AND C."""
    found: list[tuple[Node, ...]] = [()]
    for term in terms:
        options: list[tuple[Node, ...]] = [(term,)]
        if isinstance(term, Call) and term.name == "OR" and query.may_read_both(term):
            options = [each for option in term.args for each in _alternatives(query, operands(option, "AND"))]
        found = [(*start, *option) for start in found for option in options]
        if len(found) > _MOST_ALTERNATIVES:
            raise ExpressionError(f"a subquery has more than {_MOST_ALTERNATIVES} alternatives that read both tables")
    return found


def _correlation(query: _Query, term: Node) -> tuple[Node, Node] | None:
    """The mapping table's side and the governed row's side of an equality, where its spelling tells them apart."""
    if isinstance(term, Call) and term.name == "=":
        for inner, outer in (term.args, term.args[::-1]):
            is_val = query.sides(inner) == {False} and first_names(inner) and not first_names(outer)
            if query.sides(outer) == {False} and (query.sides(inner) == {True} or is_val):
                return query.inner(inner), outer
    return None


def _own_term(query: _Query, term: Node) -> Node:
    """A term of the subquery's own condition."""
    if (
        isinstance(term, Call)
        and query.is_unplaced(term)
        and first_names(term.args[0]).isdisjoint(first_names(term.args[1]))
    ):
        return query.inner(Call(UNPLACED, term.args))
    if query.may_read_both(term):
        raise ExpressionError(
            f"{render(term)} is not supported in a subquery; write each of the mapping table's columns with its alias, "
            "and compare them with the governed table's by = alone, as in m.region = region"
        )
    return query.inner(term)
