"""Damaging, wrapping or requoting a restricting statement never gives more access with exit status 0.

Each change is made to each statement in turn. The import must then fail, or print the policies of the whole file. Names
and constants are left alone, as are cuts that leave a valid statement: nothing could tell those from what was meant.
"""

import json
import re
from copy import deepcopy
from functools import cache, reduce
from operator import getitem

import pytest

from iceveil.api import ConfigError
from iceveil.policy import check_expression
from iceveil_plugins.importers.ddl import import_ddl
from iceveil_plugins.importers.draft import Draft
from iceveil_plugins.importers.ranger import import_ranger
from tests.plugins.importers.test_ranger import OPEN, filtering, item, masking, policy

# Every policy and tag is also set on another table, so that the loss of a statement leaves none of them unused.
SCRIPTS = {
    "snowflake": (
        """use schema lake.hr; grant select on all tables in schema hr to role r; grant role r to role q;
        grant select on future tables in schema hr to role r;
        grant role r to user bo; grant usage on schema hr to role r; grant usage on schema hr to role gone;
        grant select on table people to role gone;
        create masking policy m as (v string) returns string -> 'x'; alter tag u set masking policy m;
        create row access policy p as (v string) returns boolean -> v = 'x';
        create table notes (a text masking policy m, b text tag (u = 'x'), c text)
          row access policy p on (a); alter table notes alter c set tag t = 'x';""",
        "ALTER TABLE people MODIFY COLUMN email SET MASKING POLICY m",
        "ALTER TABLE people MODIFY ( COLUMN a SET MASKING POLICY m , COLUMN b SET MASKING POLICY m )",
        "ALTER TABLE people ADD ROW ACCESS POLICY p ON ( region )",
        "ALTER TABLE people ADD COLUMN email TEXT WITH MASKING POLICY m",
        "ALTER TABLE people ALTER COLUMN email SET TAG u = 'x'",
        "ALTER TAG t SET MASKING POLICY m",
        "CREATE TABLE old ( a TEXT WITH MASKING POLICY m , b TEXT WITH TAG ( u = 'x' ) )"
        " WITH ROW ACCESS POLICY p ON ( a )",
        "REVOKE SELECT ON TABLE people FROM ROLE r",
        "REVOKE SELECT , INSERT ON ALL TABLES IN SCHEMA hr FROM ROLE r",
        "REVOKE USAGE ON SCHEMA hr FROM ROLE gone",
        "REVOKE ROLE r FROM ROLE q",
        "DROP ROLE r",
        "ALTER USER bo SET DISABLED = TRUE",
    ),
    "databricks": (
        """USE main.hr; GRANT SELECT ON SCHEMA hr TO r; GRANT SELECT ON TABLE people TO q; ALTER GROUP r ADD USER bo;
        CREATE FUNCTION m(v STRING) RETURN 'x'; CREATE FUNCTION p(v STRING) RETURN v = 'x';""",
        "ALTER TABLE people ALTER COLUMN ssn SET MASK m",
        "ALTER TABLE people SET ROW FILTER p ON ( region )",
        "ALTER TABLE people ADD COLUMN ssn STRING MASK m",
        "CREATE TABLE people ( a INT , b STRING MASK m ) WITH ROW FILTER p ON ( b )",
        "DENY SELECT ON TABLE people TO r",
        "REVOKE SELECT ON TABLE people FROM q",
        "REVOKE ALL PRIVILEGES ON TABLE people FROM q",
        "ALTER GROUP r DROP USER bo",
    ),
}
CHECK = cache(check_expression)
WRAPPERS = (
    *(
        '"{}";',
        "'{}';",
        "`{}`;",
        "$${}$$;",
        "\u201c{}\u201d;",
        "({});",
        "[{}];",
        "```sql\n{};\n```\n",
        "> {};",
        "1 {};",
    ),
    *("\n{}\n", "SELECT 1\n{};", "COMMIT\n{};", "SHOW TABLES {};", "CREATE STAGE s {};", "| {} |;", "<p>{}</p>;"),
    *("BEGIN {}; END;", "IF (x) THEN {}; END IF;", "EXECUTE IMMEDIATE '{}';", 'spark.sql("{}");', "SELECT '{}';"),
    *("SET s = '{}';", "CREATE PROCEDURE f() AS $$ {} $$;", "CREATE TASK k AS {};", "INSERT INTO todo VALUES ('{}');"),
    *('\nDDL\n"{}"\n', '\nNAME,DDL\nx,"{}"\n', '\n"a b c","{}"\n', "\n{};\nDDL\nUSE SCHEMA hr\n"),
)


def changed(statement):
    """The statement as it may reach a file, with its semicolon."""
    words = statement.split()
    for at, word in enumerate(words):
        before, after = words[:at], words[at + 1 :]
        if word.isupper() or not word[-1].isalnum():
            for new in ("", word[:-1], word + "x", f"{word} {word}", f'"{word}"', f"`{word}`", f"'{word}'"):
                yield " ".join([*before, new, *after]) + ";"
        rest, start = " ".join([word, *after]), " ".join(before)
        if at:
            yield from (
                f"{start}{gap}{rest};" for gap in (";", "\u200b", "\\n", " , ") if gap != " , " or word.isupper()
            )
        if at and not re.search(r"(?:ADD COLUMN .* .*|^CREATE .* (?:old|people|\)))$", start):
            yield start + ";"
    for wrapper in WRAPPERS:
        yield wrapper.format(statement)
        yield wrapper.format(statement.replace("'", "''"))
    yield json.dumps({"ddl": statement}) + ";"


def policies(read, source):
    """What the import prints, or None unless its exit status is 0."""
    draft = Draft(CHECK)
    try:
        read({"file": source}, draft, "lake" if "lake" in source else "main")
    except ConfigError:
        return None
    return None if draft.refusals else draft.as_yaml()


@pytest.mark.parametrize(("system", "statement"), [(key, each) for key, (_, *rest) in SCRIPTS.items() for each in rest])
def test_a_changed_statement_is_followed_or_refused(system, statement):
    def imported(text):
        return policies(lambda *given: import_ddl(system, *given), f"{SCRIPTS[system][0]}\n{text}\nCOMMIT;")

    whole = imported(statement + ";")
    assert whole not in (None, imported(""))
    lost = [text for text in dict.fromkeys(changed(statement)) if imported(text) not in (None, whole)]
    assert not lost, "\n".join(lost)


def paths(value, path=()):
    inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, each in inside:
        yield from ((*path, key), *paths(each, (*path, key)))


def changed_policies(restriction):
    """The policy with each field misspelt, wrapped or quoted, and without each field that says what it is."""
    restriction = json.loads(json.dumps(restriction))
    for *above, key in (path for path in paths(restriction) if path[0] not in ("description", "policyItems")):
        for change in ("misspelt", "lower", "list", "object", "quoted", "dropped"):
            copy = deepcopy(restriction)
            holder = reduce(getitem, above, copy)
            value = holder[key]
            if change in ("misspelt", "lower") and isinstance(key, str):
                holder[key[:-1] if change == "misspelt" else key.lower()] = holder.pop(key)
            elif change == "dropped" and key in ("policyType", "accesses", "type", "groups", "values", "rowFilterInfo"):
                del holder[key]
            elif change in ("list", "object") or (change == "quoted" and not isinstance(value, str)):
                holder[key] = {"list": [value], "object": {"value": value}, "quoted": json.dumps(value)}[change]
            yield copy


@pytest.mark.parametrize(
    "restriction",
    [
        masking(("temps", "MASK")),
        filtering(("temps", "name = 'bo'")),
        policy("p", denyPolicyItems=[item("temps")]),
        policy("p", table="pay", policyItems=[item("hr")], isDenyAllElse=True),
    ],
)
def test_a_changed_ranger_policy_is_followed_or_refused(restriction):
    def imported(*more):
        return policies(import_ranger, json.dumps([OPEN, *more]))

    whole = imported(restriction)
    assert whole not in (None, imported())
    lost = [json.dumps(each) for each in changed_policies(restriction) if imported(each) not in (None, whole)]
    assert not lost, "\n".join(lost)
