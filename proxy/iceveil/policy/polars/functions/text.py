"""Functions on strings, and on JSON that is held in one. Lengths and positions count code points, from 1."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import orjson
import polars as pl
from pyiceberg import types as t

from iceveil.policy.polars.functions import (
    ConstantParameter,
    Function,
    binary,
    constant_text,
    constant_where,
    integer,
    string,
)
from iceveil.policy.polars.typed import BOOLEAN, LONG, STRING, Typed, derive, nullable
from iceveil.policy.tree import PolicyError

_LONGEST = 2**31
MOST_REPEATS = 10_000
_LONGEST_REPETITION = 10_000_000
_Path = tuple[str | int | None, ...]
"""Keys and indexes. None is `[*]`."""

_STEP = re.compile(r"""\.([\w-]+)|\."([^"\\]*)"|\["([^"\\]*)"\]|\['([^'\\]*)'\]|\[([0-9]{1,9}|\*)\]""")
_ABSENT = object()


def _simple(operation: Callable[..., pl.Expr], result: t.IcebergType, count: int = 1) -> Function:
    def build(*values: Typed) -> Typed:
        return derive(operation(*(value.expr for value in values)), result, *values)

    return Function(build, (string,) * count)


def _count(value: Typed) -> pl.Expr:
    return value.expr.cast(pl.Int64).clip(-_LONGEST, _LONGEST)


def _length(text: pl.Expr) -> pl.Expr:
    return text.str.len_chars().cast(pl.Int64)


def _substring(text: Typed, start: Typed, length: Typed | None = None) -> Typed:
    if start.literal is not None and start.literal.value == 0:
        raise PolicyError("positions start at 1")
    position = _count(start)
    from_start = pl.when(position > 0).then(position - 1).when(position < 0).then(_length(text.expr) + position)
    offset = pl.when(from_start < 0).then(_LONGEST).otherwise(from_start)
    result = text.expr.str.slice(offset)
    if length is not None:
        result = result.str.head(_count(length).clip(0))
    return derive(result, STRING, *filter(None, (text, start, length)), can_fail=start.literal is None)


def _end(method: str, text: Typed, count: Typed) -> Typed:
    return derive(getattr(text.expr.str, method)(_count(count).clip(0)), STRING, text, count)


def _position(text: pl.Expr, part: pl.Expr) -> pl.Expr:
    # Polars' find counts bytes.
    before = _length(text.str.split(part).list.first())
    return pl.when(text.is_not_null() & part.is_not_null()).then(
        pl.when(part == "").then(1).when(text.str.contains(part, literal=True)).then(before + 1).otherwise(0)
    )


def _trim(method: str, text: Typed, characters: str = " ") -> Typed:
    return derive(getattr(text.expr.str, method)(characters), STRING, text)


def _concat(*parts: Typed) -> Typed:
    return derive(pl.concat_str(part.expr for part in parts), STRING, *parts)


def _replace(text: Typed, old: str, new: str = "") -> Typed:
    return derive(text.expr.str.replace_all(old, new, literal=True), STRING, text) if old else text


def _split_part(text: Typed, separator: str, position: int) -> Typed:
    part = _split_part_as_trino(text, separator, position).expr
    return derive(pl.when(text.expr.is_not_null()).then(part.fill_null("")), STRING, text)


def _split_part_as_trino(text: Typed, separator: str, position: int) -> Typed:
    return nullable(text.expr.str.split(separator).list.get(position - (position > 0), null_on_oob=True), STRING, text)


def _repeat(text: str, count: Typed) -> Typed:
    times = pl.when(_count(count) <= MOST_REPEATS).then(_count(count).clip(0))
    most = MOST_REPEATS if count.literal is None else min(count.literal.value, MOST_REPEATS)
    if len(text) * most > _LONGEST_REPETITION:
        raise PolicyError("the text is too long to repeat")
    return derive(pl.lit(text * most).str.head(times * len(text)), STRING, count, can_fail=True)


def _pad(method: str, text: Typed, length: Typed, fill: str = " ") -> Typed:
    size = pl.when(_count(length) <= MOST_REPEATS).then(_count(length).clip(0))
    padded = getattr(text.expr.str.head(size).str, method)(size.cast(pl.UInt64), fill)
    return derive(padded, STRING, text, length, can_fail=True)


def _like(flags: str, text: Typed, pattern: str, escape: str | None = None) -> Typed:
    parts, characters = [], iter(pattern)
    for character in characters:
        if character != escape:
            parts.append({"%": ".*", "_": "."}.get(character) or pl.escape_regex(character))
        elif (escaped := next(characters, None)) in ("%", "_", escape):
            parts.append(pl.escape_regex(escaped))
        else:
            raise PolicyError("in a LIKE pattern, the escape character must come before %, _ or itself")
    return _matches(text, _regex(f"(?{flags})^{''.join(parts)}$"))


def _matches(text: Typed, pattern: str) -> Typed:
    return derive(text.expr.str.contains(pattern), BOOLEAN, text)


def _regexp_replace(group_mark: str, text: Typed, pattern: str, replacement: str = "") -> Typed:
    groups = len(pl.Series([""]).str.extract_groups(f"({pattern})").struct.fields) - 1

    def translate(match: re.Match[str]) -> str:
        if match["group"] is None:
            return match[0][-1].replace("$", "$$")
        if int(match["group"]) > groups:
            raise PolicyError("the replacement names a group that the pattern does not have")
        return "${" + match["group"] + "}"

    if group_mark == "$" and "${" in replacement:
        raise PolicyError("a replacement can refer to a group by number only")
    template = re.sub(rf"{re.escape(group_mark)}(?P<group>[0-9])|\\.|\$", translate, replacement)
    # The group keeps Polars from taking a plain pattern, and with it the replacement, literally.
    return derive(text.expr.str.replace_all(f"(?:{pattern})", template), STRING, text)


def _regex(pattern: str) -> str:
    try:
        pl.Series([""]).str.contains(pattern)
        pl.Series([""]).str.contains(f"({pattern})")
    except pl.exceptions.PolarsError:
        raise PolicyError(
            "a regular expression is not valid; look-around and back-references are not supported"
        ) from None
    return pattern


_PATTERN = ConstantParameter(string, _regex)
_CHARACTER = constant_where(string, lambda text: len(text) == 1, "expected exactly one character")
_PART = constant_where(integer, lambda n: 0 < abs(n) < _LONGEST, "parts are numbered from 1, or from -1 at the end")
_SPLIT = (string, constant_where(string, bool, "the separator is empty"), _PART)
_TRIMS = {"trim": "strip_chars", "ltrim": "strip_chars_start", "rtrim": "strip_chars_end"}


def _read_path(text: str) -> _Path:
    if not re.fullmatch(rf"\$(?:{_STEP.pattern})*", text):
        raise PolicyError("""a JSON path is $ and then steps such as .name, ."any name", [0] or [*]""")
    steps = ((step.lastindex, step[step.lastindex or 0]) for step in _STEP.finditer(text))
    return tuple(step if kind != _STEP.groups else None if step == "*" else int(step) for kind, step in steps)


def _read_single_path(text: str) -> _Path:
    if None in (path := _read_path(text)):
        raise PolicyError("the path must lead to one value, so it cannot have [*]")
    return path


def _refuse_constant(name: str) -> None:
    raise ValueError


# Numbers stay as they are written: a float would round a long id or an amount.
_DECODER = json.JSONDecoder(parse_int=orjson.Fragment, parse_float=orjson.Fragment, parse_constant=_refuse_constant)


def _scalar(path: _Path, value: Any) -> bytes | None:
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    if value is None or isinstance(value, dict | list):
        return None
    return value.encode() if isinstance(value, str) else orjson.dumps(value)


def _kept(paths: Sequence[_Path], depth: int, value: Any) -> Any:
    """The parts of the value that the paths lead to after so many steps, or `_ABSENT` if there is none."""
    if depth in map(len, paths):
        return value
    if isinstance(value, dict):
        members = {}
        for key in filter({path[depth] for path in paths}.__contains__, value):
            if (inner := _kept([each for each in paths if each[depth] == key], depth + 1, value[key])) is not _ABSENT:
                members[key] = inner
        return members or _ABSENT
    if paths and isinstance(value, list):
        items = [_kept([p for p in paths if p[depth] in (i, None)], depth + 1, item) for i, item in enumerate(value)]
        while items and items[-1] is _ABSENT:
            items.pop()
        return [None if item is _ABSENT else item for item in items] or _ABSENT
    return _ABSENT


def _document(paths: Sequence[_Path], value: Any) -> bytes:
    kept = _kept(paths, 0, value)
    return b"{}" if kept is _ABSENT else orjson.dumps(kept)


def _for_documents(change: Callable[[Any], bytes | None], texts: pl.Series) -> pl.Series:
    def changed(text: str | None) -> bytes | None:
        try:
            return None if text is None else change(_DECODER.decode(text))
        except (ValueError, RecursionError, orjson.JSONEncodeError):
            return None

    return pl.Series(list(map(changed, texts.to_list())), dtype=pl.Binary).cast(pl.String)


def _on_json(text: Typed, change: Callable[[Any], bytes | None]) -> Typed:
    result = text.expr.map_batches(partial(_for_documents, change), pl.String, is_elementwise=True)
    return nullable(result, STRING, text)


FUNCTIONS = {
    "LIKE": Function(partial(_like, "s"), (string, constant_text, _CHARACTER), optional=1),
    "ILIKE": Function(partial(_like, "si"), (string, constant_text, _CHARACTER), optional=1),
    "lower": _simple(lambda text: text.str.to_lowercase(), STRING),
    "upper": _simple(lambda text: text.str.to_uppercase(), STRING),
    "length": _simple(_length, LONG),
    "starts_with": _simple(lambda text, part: text.str.starts_with(part), BOOLEAN, 2),
    "ends_with": _simple(lambda text, part: text.str.ends_with(part), BOOLEAN, 2),
    "contains": _simple(lambda text, part: text.str.contains(part, literal=True), BOOLEAN, 2),
    "strpos": _simple(_position, LONG, 2),
    "to_utf8": _simple(lambda text: text.cast(pl.Binary), t.BinaryType()),
    "to_hex": Function(lambda data: derive(data.expr.bin.encode("hex").str.to_uppercase(), STRING, data), (binary,)),
    "substring": Function(_substring, (string, integer, integer), optional=1),
    "left": Function(partial(_end, "head"), (string, integer)),
    "right": Function(partial(_end, "tail"), (string, integer)),
    **{name: Function(partial(_trim, method), (string, constant_text), optional=1) for name, method in _TRIMS.items()},
    "concat": Function(_concat, (string,), variadic=True),
    "replace": Function(_replace, (string, constant_text, constant_text), optional=1),
    "split_part": Function(_split_part, _SPLIT),
    "TRINO split_part": Function(_split_part_as_trino, _SPLIT),
    "repeat": Function(_repeat, (constant_text, integer)),
    "lpad": Function(partial(_pad, "pad_start"), (string, integer, _CHARACTER), optional=1),
    "rpad": Function(partial(_pad, "pad_end"), (string, integer, _CHARACTER), optional=1),
    "regexp_like": Function(_matches, (string, _PATTERN)),
    "regexp_replace": Function(partial(_regexp_replace, "\\"), (string, _PATTERN, constant_text), optional=1),
    "TRINO regexp_replace": Function(partial(_regexp_replace, "$"), (string, _PATTERN, constant_text), optional=1),
    "json_value": Function(
        lambda text, path: _on_json(text, partial(_scalar, path)),
        (string, ConstantParameter(string, _read_single_path)),
    ),
    "json_keep": Function(
        lambda text, *paths: _on_json(text, partial(_document, paths)),
        (string, ConstantParameter(string, _read_path)),
        variadic=True,
    ),
}
