"""Converts sqlglot's tree to the expression tree. Any syntax or function that is not known here is an error."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pyiceberg import types as t
from sqlglot import exp

from iceveil.api import ExpressionError
from iceveil.policy.polars.compiler import FUNCTIONS
from iceveil.policy.polars.functions import ConstantParameter, string
from iceveil.policy.polars.functions.arithmetic import PARTS
from iceveil.policy.polars.typed import constant, is_untyped_null
from iceveil.policy.sql import subqueries
from iceveil.policy.sql.grammar import allow_only, dotted_name, read_type, unsupported
from iceveil.policy.tree import (
    CONTEXT_ARITY,
    FALSE,
    NULL,
    TAG_FUNCTIONS,
    Call,
    ColumnReference,
    Literal,
    Node,
    PolicyError,
    Value,
    call,
    is_null,
    literal,
    null_if,
    public_name,
    reads_data,
    same_value,
)

_MOST_LEVELS = 60
_TAKE_A_UNIT = ("date_add", "dateadd", "date_trunc")
_OPERATORS: dict[type[exp.Expr], str] = {
    exp.EQ: "=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
}
_CHAINS: dict[type[exp.Expr], str] = {exp.And: "AND", exp.Or: "OR", exp.DPipe: "||"}
_KEYWORDS: dict[type[exp.Expr], str] = {
    exp.CurrentUser: "current_user",
    exp.CurrentDate: "current_date",
    exp.CurrentTime: "current_time",
    exp.CurrentTimestamp: "current_timestamp",
}
_ALIASES = {
    "substr": "substring",
    "len": "length",
    "char_length": "length",
    "ceiling": "ceil",
    "ifnull": "coalesce",
    "nvl": "coalesce",
    "startswith": "starts_with",
    "endswith": "ends_with",
    "mod": "%",
    "iff": "if",
    "dateadd": "date_add",
}
CLOCKS = ("now", "current_timestamp", "current_time", "localtimestamp", "getdate", "sysdate")
_DOUBLED_BACKSLASH = re.compile(r"(?<!\\)\\\\[^\\\]/]")


class Converter:
    """Converts sqlglot's tree. A dialect overrides `named` and some of the `rules`."""

    def __init__(self, *, has_val: bool = True) -> None:
        self.rules = _RULES
        self.has_val = has_val
        self.depth = 0

    def convert(self, node: exp.Expr) -> Node:
        if type(node) not in self.rules:
            raise unsupported(node)
        rule, *parts = self.rules[type(node)]
        allow_only(node, "this", *parts)
        self.depth += 1
        if self.depth > _MOST_LEVELS:
            raise RecursionError
        converted: Node = rule(self, node)
        self.depth -= 1
        return call("NOT", converted) if node.args.get("negate") else converted

    def parts(self, node: exp.Expr, *names: str) -> tuple[Node, ...]:
        return tuple(self.convert(node.args[name]) for name in names if node.args.get(name) is not None)

    def pair(self, node: exp.Expr) -> tuple[Node, ...]:
        return self.parts(node, "this", "expression")

    def named(self, name: str, args: tuple[Node, ...]) -> Node:
        return call("concat", *args) if name == "||" else function_call(name, args)

    def operator(self, node: exp.Expr) -> Node:
        return checked_call(_OPERATORS[type(node)], self.pair(node))

    def chain(self, node: exp.Expr) -> Node:
        kind, terms = type(node), []
        while type(node) is kind:
            terms.append(node.expression)
            node = node.this
        args = tuple(map(self.convert, (node, *reversed(terms))))
        return self.named("||", args) if kind is exp.DPipe else call(_CHAINS[kind], *args)

    def constant(self, node: exp.Literal) -> Node:
        text = node.name
        if node.is_string:
            return literal(text)
        if not re.fullmatch(r"[0-9]*\.?[0-9]*(?:[eE][+-]?[0-9]+)?", text):
            raise unsupported(node)
        return literal(float(text) if "e" in text.lower() else Decimal(text) if "." in text else int(Decimal(text)))

    def hexadecimal(self, node: exp.HexString) -> Node:
        if not re.fullmatch("(?:[0-9a-fA-F]{2})*", node.name):
            raise ExpressionError("a binary constant needs two hex digits for each byte")
        return literal(bytes.fromhex(node.name))

    def column(self, node: exp.Expr) -> Node:
        path = dotted_name(node)
        is_quoted = any(part.quoted and part.name == path[0] for part in node.find_all(exp.Identifier))
        if not is_quoted and path == (path[0],) and path[0].lower() == "current_role":
            return call("current_role")
        return Value(path[1:]) if path[0].lower() == "val" and self.has_val and not is_quoted else ColumnReference(path)

    def sum(self, node: exp.Add | exp.Sub) -> Node:
        interval = node.expression
        if not isinstance(interval, exp.Interval):
            return call("+" if isinstance(node, exp.Add) else "-", *self.pair(node))
        count = interval.this
        if not (isinstance(count, exp.Literal) and re.fullmatch("-?[0-9]{1,18}", count.name) and interval.unit):
            raise unsupported(interval, "write it as INTERVAL '30' DAY")
        steps = int(count.name) * (1 if isinstance(node, exp.Add) else -1)
        return checked_call("date_add", (literal(interval.unit.name), literal(steps), self.convert(node.this)))

    def test(self, node: exp.Is) -> Node:
        value, expected = self.convert(node.this), node.expression
        if isinstance(expected, exp.Null):
            return call("IS NULL", value)
        if not isinstance(expected, exp.Boolean):
            raise unsupported(node)
        return call("coalesce", call("=", value, literal(expected.this)), FALSE)

    def between(self, node: exp.Between) -> Node:
        value, low, high = self.parts(node, "this", "low", "high")
        return call("AND", call(">=", value, low), call("<=", value, high))

    def within(self, node: exp.In) -> Node:
        if isinstance(node.this, exp.Tuple):
            raise unsupported(node, "use EXISTS or OR to match on several columns")
        if query := node.args.get("query"):
            allow_only(query, "this")
            return subqueries.in_subquery(self.convert(node.this), query.this, self.convert)
        if not node.expressions:
            raise unsupported(node, "the list is empty")
        return call("IN", *map(self.convert, (node.this, *node.expressions)))

    def like(self, node: exp.Expr, *escape: Node) -> Node:
        return checked_call("LIKE" if isinstance(node, exp.Like) else "ILIKE", (*self.pair(node), *escape))

    def escape(self, node: exp.Escape) -> Node:
        if not isinstance(node.this, exp.Like | exp.ILike):
            raise unsupported(node)
        matches = self.like(node.this, self.convert(node.expression))
        return call("NOT", matches) if node.this.args.get("negate") else matches

    def case(self, node: exp.Case) -> Node:
        subject = self.parts(node, "this")
        args: list[Node] = []
        for branch in node.args["ifs"]:
            test, result = self.parts(branch, "this", "true")
            args += [call("=", *subject, test) if subject else test, result]
        return call("CASE", *args, *(self.parts(node, "default") or (NULL,)))

    def cast(self, node: exp.Cast) -> Node:
        target, length = read_type(node.to)
        name = "TRY_CAST" if isinstance(node, exp.TryCast) else "CAST"
        converted = call(name, self.convert(node.this), Literal(None, target))
        return converted if length is None else call("left", converted, literal(length))

    def trim(self, node: exp.Trim) -> Node:
        name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.args.get("position") or "", "trim")
        return self.named(name, self.pair(node))

    def extract(self, node: exp.Extract) -> Node:
        if node.name.lower() not in PARTS:
            raise unsupported(node, f"the parts are {', '.join(PARTS)}")
        return self.named(node.name, self.parts(node, "expression"))

    def function(self, node: exp.Anonymous) -> Node:
        args = node.expressions
        if node.name.lower() in _TAKE_A_UNIT and args and isinstance(args[0], exp.Column) and not args[0].table:
            args = [exp.Literal.string(args[0].name), *args[1:]]
        return self.named(node.name, tuple(map(self.convert, args)))


def _negate(converter: Converter, node: exp.Neg) -> Node:
    value = converter.convert(node.this)
    if isinstance(value, Literal) and type(value.value) in (int, float, Decimal):
        return literal(value.value.copy_negate() if isinstance(value.value, Decimal) else -value.value)
    return call("NEGATE", value)


def _subscript(converter: Converter, node: exp.Bracket) -> Node:
    if len(node.expressions) != 1 or not node.expressions[0].is_string:
        raise unsupported(node, "write element_at(list, position), which counts from 1, or element_at(map, key)")
    return checked_call("element_at", (converter.convert(node.this), converter.convert(node.expressions[0])))


def _keyword(converter: Converter, node: exp.Expr) -> Node:
    return converter.named(_KEYWORDS[type(node)], converter.parts(node, "this"))


# For each kind of sqlglot node: how to convert it, and the parts that it may have besides `this`.
_RULES: dict[type[exp.Expr], tuple[Callable[[Converter, Any], Node], *tuple[str, ...]]] = {
    **dict.fromkeys(_OPERATORS, (Converter.operator, "expression")),
    **dict.fromkeys(_CHAINS, (Converter.chain, "expression", "safe")),
    **dict.fromkeys(_KEYWORDS, (_keyword,)),
    exp.Paren: (lambda c, node: c.convert(node.this),),
    exp.Null: (lambda c, node: NULL,),
    exp.Boolean: (lambda c, node: literal(node.this),),
    exp.Literal: (Converter.constant, "is_string"),
    exp.HexString: (Converter.hexadecimal,),
    exp.Column: (Converter.column, "table", "db", "catalog"),
    exp.Dot: (Converter.column, "expression"),
    exp.Not: (lambda c, node: call("NOT", c.convert(node.this)),),
    exp.Neg: (_negate,),
    exp.Bracket: (_subscript, "expressions"),
    exp.NEQ: (lambda c, node: call("NOT", call("=", *c.pair(node))), "expression"),
    exp.NullSafeEQ: (lambda c, node: same_value(*c.pair(node)), "expression"),
    exp.NullSafeNEQ: (lambda c, node: call("NOT", same_value(*c.pair(node))), "expression"),
    exp.Add: (Converter.sum, "expression"),
    exp.Sub: (Converter.sum, "expression"),
    exp.Is: (Converter.test, "expression", "negate"),
    exp.Between: (Converter.between, "low", "high"),
    exp.In: (Converter.within, "expressions", "query"),
    exp.Exists: (lambda c, node: subqueries.exists(node.this, c.convert),),
    exp.Subquery: (lambda c, node: subqueries.scalar(node.this, c.convert),),
    exp.Like: (Converter.like, "expression", "negate"),
    exp.ILike: (Converter.like, "expression", "negate"),
    exp.Escape: (Converter.escape, "expression"),
    exp.Case: (Converter.case, "ifs", "default"),
    exp.If: (lambda c, node: call("CASE", *(*c.parts(node, "this", "true", "false"), NULL)[:3]), "true", "false"),
    exp.Cast: (Converter.cast, "to"),
    exp.TryCast: (Converter.cast, "to", "safe"),
    exp.Extract: (Converter.extract, "expression"),
    exp.Substring: (lambda c, node: c.named("substring", c.parts(node, "this", "start", "length")), "start", "length"),
    exp.Trim: (Converter.trim, "expression", "position"),
    exp.StrPosition: (lambda c, node: c.named("strpos", c.parts(node, "this", "substr")), "substr"),
    exp.Anonymous: (Converter.function, "expressions"),
}


def _get_tag(name: Node, subject: Node, domain: Node) -> Node:
    if subject != call("current_user") or not (isinstance(domain, Literal) and str(domain.value).upper() == "USER"):
        raise ExpressionError("SYSTEM$GET_TAG reads only the caller's tags: write (name, CURRENT_USER(), 'USER')")
    return checked_call("user_tag", (name,))


_SHORTHANDS: dict[str, tuple[int, Callable[..., Node]]] = {
    "if": (3, lambda *args: call("CASE", *args)),
    "nullif": (2, null_if),
    "date": (1, lambda value: call("CAST", value, Literal(None, t.DateType()))),
    "system$get_tag": (3, _get_tag),
}


OWN_NAMES = frozenset(name for name in (*FUNCTIONS, *CONTEXT_ARITY, *_SHORTHANDS, *_ALIASES) if name.islower())


class UnknownFunction(ExpressionError):
    """The dialect has no function of this name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"unknown function {name}")
        self.name = name


def function_call(written: str, args: tuple[Node, ...]) -> Node:
    """The tree for `written(args)`."""
    name = _ALIASES.get(written.lower(), written.lower())
    if name in _SHORTHANDS:
        count, expand = _SHORTHANDS[name]
        if len(args) != count:
            raise wrong_count(written, args)
        return expand(*args)
    if name == "sha2" and args[1:] in ((), (literal(256),)):
        name, args = "sha256", args[:1]
    if name in CLOCKS:
        raise ExpressionError(f"{name} is not supported, as every moment would need its own copy; use current_date()")
    if name not in FUNCTIONS and name not in CONTEXT_ARITY:
        raise UnknownFunction(written)
    if name.startswith("regexp_"):
        _check_backslashes(name, args[1:])
    return checked_call(name, args)


def _check_backslashes(name: str, args: tuple[Node, ...]) -> None:
    """Snowflake and Spark double them. Read as it stands, such a pattern would match nothing, and so mask nothing."""
    if args and isinstance(args[0], Literal) and _DOUBLED_BACKSLASH.search(str(args[0].value)):
        raise ExpressionError(rf"in {name}, write one backslash, as in '\d', or set `dialect`; '[\\]' matches one")


def checked_call(name: str, args: tuple[Node, ...]) -> Call:
    """A call to a known function or operator."""
    if name in CONTEXT_ARITY:
        if len(args) != CONTEXT_ARITY[name]:
            raise wrong_count(name, args)
        if name in TAG_FUNCTIONS and reads_data(args[0]):
            raise ExpressionError(f"the tag's name in {name} cannot come from a column; put it in single quotes")
        return Call(name, args)
    function = FUNCTIONS[name]
    if not function.takes(len(args)):
        raise wrong_count(name, args)
    for position, argument in enumerate(args):
        if isinstance(parameter := function.parameter(position), ConstantParameter):
            _check_known(parameter, argument, f"argument {position + 1} of {public_name(name)}")
    if function.parameters[0] is string:
        _try_on_nulls(name, args)
    return Call(name, args)


def _try_on_nulls(name: str, args: tuple[Node, ...]) -> None:
    """Some arguments are only wrong together, as a pattern and its escape character can be."""
    function = FUNCTIONS[name]
    values = [constant(arg if isinstance(arg, Literal) else NULL) for arg in args]
    if any(
        isinstance(function.parameter(i), ConstantParameter) and is_untyped_null(value)
        for i, value in enumerate(values)
    ):
        return
    try:
        function.build(*(function.parameter(i)(value) for i, value in enumerate(values)))
    except PolicyError as error:
        raise ExpressionError(f"in {public_name(name)}, {error}") from None


def _check_known(parameter: ConstantParameter, argument: Node, place: str) -> None:
    if reads_data(argument):
        raise ExpressionError(f"{place} must be a constant or come from the caller, not from a column")
    if isinstance(argument, Literal) and not is_null(argument):
        try:
            parameter(constant(argument))
        except PolicyError as error:
            raise ExpressionError(f"{place}: {error}") from None


def wrong_count(name: str, args: tuple[Node, ...]) -> ExpressionError:
    """The error for a call with too few or too many arguments."""
    return ExpressionError(f"{public_name(name)} does not take {len(args)} argument{'s' * (len(args) != 1)}")
