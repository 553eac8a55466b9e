"""What `access` and `diff` count of the trail."""

import pyarrow as pa

from tests.cli.commands.test_access import cells
from tests.cli.commands.test_diff import propose, reading
from tests.support.audit_trail import trail_files


def test_reads_follow_a_table_that_was_renamed(configure, seeded):
    seeded.sql.create_namespace("moved")
    for name in ("moved.before", "moved.other"):
        seeded.sql.create_table(name, pa.schema({"email": pa.string()}))
    old = {"users": {name: {"roles": ["A"]} for name in ("busy", "idle")}, "grants": [reading("A", "moved.*")]}
    with configure(old) as setup:
        setup.client("busy").load_table("moved.before")
        setup.client("idle").load_table("moved.other")
    seeded.sql.rename_table("moved.before", "moved.after")

    assert cells(setup, "--table", "moved.after", "--unused").keys() == {("idle", "email")}
    mask = {"expression": "'*'", "attach": [{"table": "moved.after", "column": "email"}]}
    [affected] = setup.json("diff", propose(setup, old | {"masks": {"m": mask}}), "--since", "1d")["affected"]
    assert (affected["user"], affected["table"], affected["requests"]) == ("busy", "moved.after", 1)


def test_nobody_is_called_unused_on_a_trail_with_a_gap(configure):
    with configure({"grants": [reading("A", "demo.*")]}) as setup:
        setup.client("ana", "A").load_table("demo.user_info")
    trail_files(setup.directory / "audit")[0].unlink()
    assert "has a gap" in setup.json("access", "--unused", status=1)["error"]
