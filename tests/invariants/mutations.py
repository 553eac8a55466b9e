"""Hypothesis strategies that spoil a well-formed value a little, so that it gets past the first check."""

from hypothesis import strategies as st

_TEXTS = [
    "",
    " ",
    ".",
    "..",
    "*",
    "a.b",
    "a\x1fb",
    "\x00",
    "é",
    "%2F",
    "x" * 300,
    "id",
    "email",
    "struct",
    "list",
    "map",
]
_TEXTS += [
    "long",
    "decimal(99, 1)",
    "fixed[0]",
    "variant",
    "assert-create",
    "add-schema",
    "remove-schemas",
    "not",
    "or",
]
_TEXTS += ["set-location", "set-current-schema", "remove-properties", "assign-uuid", "s3://lake/x", "http://[", "_file"]
_KEYS = ["type", "id", "name", "location", "schema", "schema-id", "schema-ids", "fields", "updates", "removals", "uuid"]
_KEYS += ["snapshot", "snapshot-id", "start-snapshot-id", "identifier-field-ids", "initial-default", "properties"]
_KEYS += ["stage-create", "requirements", "warehouse", "child", "value", "body", "doc", "element", "key", "summary"]

_scalars = st.sampled_from([None, True, False, 0, 1, 2, -1, 1001, 2**31, 2**63, 2**64, 1.5, float("nan"), *_TEXTS])
junk = st.one_of(
    _scalars,
    st.lists(_scalars, max_size=2),
    st.dictionaries(st.sampled_from(_KEYS), _scalars, max_size=2),
    st.lists(st.dictionaries(st.sampled_from(_KEYS), _scalars, max_size=2), max_size=2),
)


def _containers(node):
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from _containers(child)


def _copied(node):
    if isinstance(node, dict):
        return {key: _copied(value) for key, value in node.items()}
    return list(map(_copied, node)) if isinstance(node, list) else node


@st.composite
def mutated_json(draw, value):
    """`value` with a few members replaced, added, repeated or removed."""
    value = _copied(value)
    for _ in range(draw(st.integers(1, 3))):
        nodes = list(_containers(value))
        node = nodes[draw(st.integers(0, len(nodes) - 1))]
        change = draw(st.sampled_from(["replace", "replace", "add", "remove"])) if node else "add"
        if change == "add" and isinstance(node, list):
            node.append(_copied(node[-1]) if node and draw(st.booleans()) else draw(junk))
        elif change == "add":
            node[draw(st.sampled_from(_KEYS))] = draw(junk)
        else:
            place = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if change == "remove":
                del node[place]
            else:
                node[place] = draw(junk)
    return value


_PIECES = [
    "/",
    "//",
    "..",
    "/../",
    "%",
    "%00",
    "%1F",
    "%2F",
    "%2e",
    "%25",
    "%ff",
    "%C3%A9",
    "+",
    "?",
    "&",
    "=",
    ";",
    "#",
]
_PIECES += ["@", "\\", ",", "-", ":", "[", '"', "0", "9" * 25, "namespaces/", "a" * 1100, "é", "\udcff", "\t", " "]


@st.composite
def mutated_text(draw, text):
    """`text` with a few stretches replaced. A byte that is not UTF-8 is a surrogate, as aiohttp hands it over."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 0, 1, 4]))
        text = text[:start] + draw(st.sampled_from(["", *_PIECES])) + text[end:]
    return text
