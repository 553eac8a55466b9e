import pytest

from iceveil.api import ConfigError, Document, Duration, Size, Text, load_yaml, read_yaml


class Sample(Document):
    roles: tuple[Text, ...] = ()
    labels: dict[str, str] | None = None
    wait: Duration = 1
    size: Size = 1
    enabled: bool = False


def load(tmp_path, content):
    path = tmp_path / "sample.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_yaml(path, Sample)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "version: 1\nroles:\n  - Équipe\n".replace("\n", newline)
    assert load(tmp_path, text.encode(encoding)).roles == ("Équipe",)


def test_names_that_yaml_would_take_for_other_types_stay_text(tmp_path):
    sample = load(tmp_path, "roles: [no, 123, 010, 1e3, 2024-01-01]\nlabels: {no: yes, 1.10: off}\nenabled: yes")
    assert sample.roles == ("no", "123", "010", "1e3", "2024-01-01")
    assert sample.labels == {"no": "yes", "1.10": "off"}
    assert sample.enabled is True


def test_references_are_filled_as_text_and_never_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLE", "a: [b] ${HOME}")
    (tmp_path / "mounted").write_text("from a file\n")
    sample = load(tmp_path, "roles:\n- ${ROLE}\n- ${file:mounted}\n- $${ROLE}")
    assert sample.roles == ("a: [b] ${HOME}", "from a file", "${ROLE}")


def test_quantities_have_units_and_anchors_merge(tmp_path):
    sample = load(tmp_path, "wait: 1.5m\nsize: 2MiB\nlabels: {<<: {a: base, b: base}, b: own}")
    assert (sample.wait, sample.size, sample.labels) == (90, 2 << 20, {"a": "base", "b": "own"})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("roles: [a]\nroles: [b]", "line 2: roles: duplicate key, first given on line 1"),
        ("rolse: [a]", "rolse: unknown key (did you mean roles?)"),
        ("roles: a", "roles: must be a list"),
        ("roles: [null]", "roles[0]: has no value"),
        ("roles: [a\nwait: 1s", "not valid YAML"),
        ("labels:\n\ta: b", "line 2: not valid YAML"),
        ("roles: [a]\n---\nroles: [b]", "single document"),
        ("roles: [Équipe]".encode("cp1252"), "line 1: is not UTF-8"),
        ("roles: [“a”]", "curly quote"),
        ("roles: [a\u00a0]", "no-break space"),
        ("wait:\u00a01s\nsize: 1", "no-break space"),
        ("wait:\u00a01s\n\nsize: 1", "no-break space"),
        ("```yaml\nwait: 1s\n```", "Markdown fence"),
        ("roles: [!admin a]", "tag !admin"),
        ("roles: &a [*a]", "alias refers to itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "repeats too much"),
        ("wait: 5", "'5' is not a duration"),
        ("version: 2", "version: must be 1"),
        ("roles:\n- ${NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE is not set"),
        ("# nothing", "the file is empty"),
    ],
)
def test_a_mistake_gets_one_message_that_names_the_file_and_the_cause(tmp_path, content, expected):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, content)
    (problem,) = caught.value.problems
    assert str(problem).startswith(str(tmp_path / "sample.yaml"))
    assert expected in str(problem)


def test_text_below_the_end_marker_is_told_to_move_above_it(tmp_path):
    (path := tmp_path / "policies.yaml").write_text("grants: []\n...\nmasks: {}\n")
    with pytest.raises(ConfigError, match="move this above it"):
        read_yaml(path)
