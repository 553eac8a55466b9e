"""The arithmetic, hashes and masks that only dialects have. `sql/dialects` gives them their vendors' names."""

from collections.abc import Callable
from functools import partial

import polars as pl
import polars_hash
from pyiceberg import types as t

from iceveil.policy.polars.functions import (
    Function,
    anything,
    arithmetic,
    binary,
    constant_integer,
    constant_text,
    date_or_timestamp,
    number,
    string,
)
from iceveil.policy.polars.typed import (
    EXACT,
    FLOATS,
    INTEGERS,
    LONG,
    NUMBERS,
    STRING,
    Typed,
    big,
    build_struct,
    cast,
    derive,
    dtype,
    from_units,
    in_calendar,
    never_null,
    nullable,
    scale_of,
    to_units,
    type_name,
    whole_digits,
)
from iceveil.policy.tree import MAX_DIGITS, NAMED_STRUCT, VARIANT, PolicyError

_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_LEAST_SCALE = 6
_SPARK_SEED = 42
_WORD = 2**32


def _decimal_quotient(a: Typed, b: Typed, scale: int) -> Typed:
    """Rounded half away from zero."""
    if not 0 <= scale + scale_of(b.type) - scale_of(a.type) <= MAX_DIGITS:
        raise PolicyError(f"a quotient needs more than {MAX_DIGITS} digits; cast one side to DOUBLE")
    dividend, divisor = to_units(a, scale + scale_of(b.type)), to_units(b, scale_of(b.type))
    units = (dividend.abs() + divisor.abs() // big(2)) // divisor.abs() * dividend.sign() * divisor.sign()
    type_ = t.DecimalType(MAX_DIGITS, scale)
    return derive(from_units(units, type_), type_, a, b, can_fail=True)


def _divide_as_snowflake(a: Typed, b: Typed) -> Typed:
    if not (isinstance(a.type, EXACT) and isinstance(b.type, EXACT)):
        return arithmetic.divide(a, b)
    scale = scale_of(a.type)
    return _decimal_quotient(a, b, max(scale, min(scale + _LEAST_SCALE, 12)))


def _precision(value: Typed) -> int:
    if value.literal is not None and isinstance(value.type, INTEGERS):
        return len(str(abs(value.literal.value)))
    digits = 20 if value.type == LONG else whole_digits(value.type) + scale_of(value.type)
    if digits == MAX_DIGITS:  # As every computed decimal has here, whatever it would have there.
        raise PolicyError("the scale of this quotient is not known; cast each side to DOUBLE or a smaller DECIMAL")
    return digits


def _divide_as_spark(a: Typed, b: Typed) -> Typed:
    types = (a.type, b.type)
    if any(isinstance(each, FLOATS) for each in types) or all(isinstance(each, INTEGERS) for each in types):
        return arithmetic.divide(a, b)
    whole = _precision(a) - scale_of(a.type) + scale_of(b.type)
    scale = min(scale_of(a.type) + _precision(b) + 1, MAX_DIGITS - whole)
    return _decimal_quotient(a, b, max(scale, _LEAST_SCALE))


def _truncate(value: Typed) -> Typed:
    """A number without its fraction. Other types are left to the cast that follows."""
    if isinstance(value.type, FLOATS):
        return derive(value.expr.abs().floor() * value.expr.sign(), value.type, value)
    if not isinstance(value.type, t.DecimalType):
        return value
    units, type_ = to_units(value, value.type.scale), t.DecimalType(MAX_DIGITS, 0)
    return derive(from_units(units.abs() // big(10**value.type.scale) * units.sign(), type_), type_, value)


def _respell(value: Typed, *changes: str) -> Typed:
    """Apply each pattern and replacement to a string, to bring a vendor's spelling to the one that CAST reads."""
    if value.type != STRING:
        return value
    text = value.expr.str.strip_chars()
    for pattern, new in zip(changes[::2], changes[1::2], strict=True):
        text = text.str.replace(pattern, new)
    return derive(text, STRING, value)


def _is_nonzero(value: Typed) -> Typed:
    return derive(value.expr != 0, t.BooleanType(), value) if isinstance(value.type, NUMBERS) else value


def _date_diff(rule: str, unit: str, start: Typed, end: Typed) -> Typed:
    """`boundaries` counts the starts of periods passed. `whole` counts full periods, and so does `clamped`, for
    which a month from the 31st is full on the last day of a shorter one.
    """
    both = [cast(each, t.TimestampType()) for each in (start, end)]
    if rule == "boundaries":
        both = [arithmetic.date_trunc(unit, each) for each in both]
    a, b = (in_calendar(each.expr, each.type) for each in both)
    ticks = b.to_physical() - a.to_physical()
    if unit not in _MONTHS:
        _, seconds = arithmetic.UNITS[unit]
        return derive(ticks.abs() // (seconds * 10**6) * ticks.sign(), LONG, *both, can_fail=True)
    early, late = pl.min_horizontal(a, b), pl.max_horizontal(a, b)
    months = (late.dt.year().cast(pl.Int64) - early.dt.year()) * 12 + late.dt.month() - early.dt.month()
    due = pl.min_horizontal(early.dt.day(), late.dt.days_in_month()) if rule == "clamped" else early.dt.day()
    is_short = (late.dt.day() < due) | ((late.dt.day() == due) & (late.dt.time() < early.dt.time()))
    return derive((months - is_short.cast(pl.Int64)) // _MONTHS[unit] * ticks.sign(), LONG, *both, can_fail=True)


def _variant(value: Typed, *others: Typed) -> Typed:
    """A variant that is text equals no number or date, whereas a comparison here would take '007' for 7."""
    types = [each.type.element_type if isinstance(each.type, t.ListType) else each.type for each in (value, *others)]
    if STRING in types and (other := next((each for each in types if each not in (STRING, t.UnknownType())), None)):
        raise PolicyError(f"array_contains finds no string among values of type {type_name(other)}; cast one side")
    return value


def _named_struct(*args: Typed) -> Typed:
    return build_struct({constant_text(name): value for name, value in zip(args[::2], args[1::2], strict=True)})


def _digest(method: str, value: Typed) -> Typed:
    """The hex digest of binary as it is, and of anything else as its text."""
    data = value if isinstance(value.type, t.BinaryType | t.FixedType) else cast(value, STRING)
    is_weak = method in ("md5", "sha1")
    hashes = polars_hash.NonCryptographicHashingNameSpace if is_weak else polars_hash.CryptographicHashingNameSpace
    return derive(getattr(hashes(data.expr), method)(), STRING, data)


def _sha2(value: Typed, bits: int) -> Typed:
    if bits not in (224, 256, 384, 512):
        raise PolicyError("the length must be 224, 256, 384 or 512")
    return _digest(f"sha2_{bits}", value)


def _mask_hash(value: Typed) -> Typed:
    return _sha2(value, 256) if value.type == STRING else _null_like(value)


def _null_like(value: Typed) -> Typed:
    return nullable(pl.lit(None, dtype(value.type)), value.type)


def _murmur(data: pl.Expr) -> pl.Expr:
    hashed: pl.Expr = polars_hash.NonCryptographicHashingNameSpace(data).murmur32(seed=_SPARK_SEED)
    return hashed


def _finalize(word: pl.Expr, first: int, second: int, shifts: tuple[int, ...]) -> pl.Expr:
    """Murmur3's last step, or with inverse factors and `shifts`, its inverse."""
    word = (word ^ (word // 2**16)) * first % _WORD
    mixed = word
    for shift in shifts:
        mixed ^= word // 2**shift
    word = mixed * second % _WORD
    return word ^ (word // 2**16)


def _hash_bytes(data: pl.Series) -> pl.Series:
    """Spark's Murmur3 widens each of the last bytes to a signed word, but counts them as bytes in its last step."""
    digits, size = pl.col("digits"), pl.col("digits").str.len_bytes().cast(pl.Int64) // 2
    whole = size // 4 * 8
    tail = digits.str.slice(whole).str.replace_all("(..)", "<${1}>")
    tail = tail.str.replace_all("<([89a-f].)>", "${1}ffffff").str.replace_all("<(..)>", "${1}000000")
    padded = (digits.str.head(whole) + tail).str.decode("hex")
    first, second = 0x85EBCA6B, 0xC2B2AE35
    state = _finalize(pl.col("hash").cast(pl.UInt64), pow(second, -1, _WORD), pow(first, -1, _WORD), (13, 26))
    frame = data.bin.encode("hex").to_frame("digits")
    frame = frame.select(hash=_murmur(padded), change=(size ^ (whole // 2 + size % 4 * 4)).cast(pl.UInt64))
    frame = frame.select(state=state ^ pl.col("change"))
    return frame.select(_finalize(pl.col("state"), first, second, (13,)))["state"]


def _spark_hash(value: Typed) -> Typed:
    if isinstance(value.type, (t.DateType, t.BooleanType, *INTEGERS)):
        number = value.expr if value.type == t.LongType() else value.expr.cast(pl.Int32)
        word = _murmur(polars_hash.BytesNameSpace(number).to_le())
    elif isinstance(value.type, t.StringType | t.BinaryType):
        word = value.expr.cast(pl.Binary).map_batches(_hash_bytes, pl.UInt64, is_elementwise=True)
    else:
        raise PolicyError(f"{type_name(value.type)} cannot be hashed as Spark does; use sha2 of its text")
    return never_null(word.fill_null(_SPARK_SEED).cast(pl.Int32, wrap_numerical=True), t.IntegerType(), value)


def _mask_characters(text: pl.Expr, upper: str, lower: str, digit: str, other: str) -> pl.Expr:
    """An empty replacement keeps the characters of its class.

    The vendors keep letters that have no case, and so a Chinese or Arabic name. Here those count as lower case.
    """
    caseless, numerals = (r"\p{Lo}\p{Lm}\p{Lt}\p{M}", r"\p{N}") if not other else ("", "")
    classes = {"A": r"\p{Lu}", "a": rf"[\p{{Ll}}{caseless}]", "0": rf"[\p{{Nd}}{numerals}]"}
    classes["-"] = r"[^\p{Lu}\p{Ll}\p{Nd}]"
    # Each class first becomes one of its own members, so that no step replaces what another wrote.
    wanted = {member: new for member, new in zip(classes, (upper, lower, digit, other), strict=True) if new}
    for member in wanted:
        text = text.str.replace_all(classes[member], member)
    return text.str.replace_many(wanted) if wanted else text


def _mask_part(text: pl.Expr, part: str, count: int, change: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    if part == "all":
        return change(text)
    length = text.str.len_chars().cast(pl.Int64)
    # Hive would show the whole of a value that is no longer than the part to be shown.
    size = (length > count).cast(pl.Int64) * count if part.startswith("show") else pl.lit(count)
    cut = (length - size).clip(0) if part.endswith("last") else size
    head, tail = text.str.head(cut), text.str.slice(cut)
    return change(head) + tail if part in ("first", "show_last") else head + change(tail)


def _mask(value: Typed, part: str, count: int, upper: str, lower: str, digit: str, other: str, number: int) -> Typed:
    if value.type == STRING:
        change = partial(_mask_characters, upper=upper, lower=lower, digit=digit, other=other)
        return derive(_mask_part(value.expr, part, count, change), STRING, value)
    if value.type == t.DateType():
        return _mask_date(value, (1, 1, 1))
    if not isinstance(value.type, INTEGERS):
        return _null_like(value)
    text = value.expr.cast(pl.String).str.strip_prefix("-")
    digits = _mask_part(text, part, count, lambda text: text.str.replace_all(".", str(number)))
    result = (pl.when(value.expr < 0).then("-" + digits).otherwise(digits)).cast(dtype(value.type), strict=False)
    return derive(result, value.type, value, can_fail=True)


def _mask_whole(value: Typed, upper: str, lower: str, digit: str, other: str, number: int, *date: int) -> Typed:
    if value.type == t.DateType():
        return _mask_date(value, date)
    return _mask(value, "all", 0, upper, lower, digit, other, number)


def _mask_date(value: Typed, date: tuple[int, ...]) -> Typed:
    """`date` has the new day, month and year, or -1 to keep one."""
    text = cast(value, STRING)
    places = ((8, 2), (5, 2), (0, 4))
    parts = [
        text.expr.str.slice(start, size) if new == -1 else pl.lit(str(new).zfill(size))
        for new, (start, size) in zip(date, places, strict=True)
    ]
    masked = pl.when(text.expr.is_not_null()).then(pl.concat_str(parts[::-1], separator="-"))
    return cast(derive(masked, STRING, text), t.DateType())


def _initcap(text: Typed, separators: str) -> Typed:
    first = pl.element().str.head(1)
    capital = pl.when(first.str.to_uppercase().str.len_chars() == 1).then(first.str.to_uppercase()).otherwise(first)
    words = text.expr.str.to_lowercase().str.extract_all(f"[{separators}]+|[^{separators}]+")
    return derive(words.list.eval(capital + pl.element().str.slice(1)).list.join(""), STRING, text)


def _translate(text: Typed, old: str, new: str) -> Typed:
    changes = {character: new[i : i + 1] for i, character in reversed(list(enumerate(old)))}
    return derive(text.expr.str.replace_many(changes), STRING, text) if changes else text


def _reverse(text: Typed) -> Typed:
    return derive(text.expr.str.extract_all("(?s).").list.reverse().list.join(""), STRING, text)


def _regexp_extract(text: Typed, pattern: str, group: int) -> Typed:
    if not 0 <= group < len(pl.Series([""]).str.extract_groups(f"({pattern})").struct.fields):
        raise PolicyError("the pattern has no such group")
    return nullable(text.expr.str.extract(pattern, group), STRING, text)


def _from_hex(text: Typed) -> Typed:
    return derive(text.expr.str.decode("hex", strict=False), t.BinaryType(), text, can_fail=True)


FUNCTIONS = {
    "VENDOR divide_rounded": Function(_divide_as_snowflake, (number, number)),
    "VENDOR divide": Function(_divide_as_spark, (number, number)),
    "VENDOR truncate": Function(_truncate, (anything,)),
    "VENDOR respell": Function(_respell, (anything, constant_text), variadic=True),
    "VENDOR is_nonzero": Function(_is_nonzero, (anything,)),
    "VENDOR date_diff": Function(_date_diff, (constant_text, constant_text, date_or_timestamp, date_or_timestamp)),
    VARIANT: Function(_variant, (anything,), variadic=True, strict=False),
    NAMED_STRUCT: Function(_named_struct, (anything,), variadic=True, strict=False),
    "VENDOR try": Function(lambda value: Typed(value.expr, value.type, adds_nulls=value.adds_nulls), (anything,)),
    "VENDOR md5": Function(partial(_digest, "md5"), (anything,)),
    "VENDOR sha1": Function(partial(_digest, "sha1"), (anything,)),
    "VENDOR sha2": Function(_sha2, (anything, constant_integer)),
    "VENDOR hash": Function(_spark_hash, (anything,), strict=False),
    "VENDOR mask_hash": Function(_mask_hash, (anything,)),
    "VENDOR mask": Function(_mask_whole, (anything, *[constant_text] * 4, *[constant_integer] * 4)),
    "VENDOR mask_n": Function(
        _mask, (anything, constant_text, constant_integer, *[constant_text] * 4, constant_integer)
    ),
    "VENDOR initcap": Function(_initcap, (string, constant_text)),
    "VENDOR translate": Function(_translate, (string, constant_text, constant_text)),
    "VENDOR reverse": Function(_reverse, (string,)),
    "VENDOR regexp_extract": Function(_regexp_extract, (string, constant_text, constant_integer)),
    "VENDOR from_hex": Function(_from_hex, (string,)),
    "VENDOR base64": Function(lambda data: derive(data.expr.bin.encode("base64"), STRING, data), (binary,)),
}
