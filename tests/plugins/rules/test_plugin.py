"""A policies file, decided by the code that serves requests."""

from click.testing import CliRunner

from iceveil.cli.main import main

POLICIES = """
grants: [{roles: ["*"], tables: ["sales.*"], privileges: [read]}]
row_filters:
  mine:
    expression: EXISTS (SELECT 1 FROM gov.managers WHERE manager = current_user() AND region = orders.region)
    attach: [{table: "sales.*"}]
"""
CASES = """
tables:
  gov.managers: {columns: {manager: string, region: string}, rows: [{manager: bo, region: EU}]}
  sales.orders: {columns: {region: string}, rows: [{region: EU}, {region: US}]}
  sales.returns: {columns: {region: string}, rows: [{region: EU}]}
cases:
  - {name: named, caller: {user: bo}, table: sales.orders, expect: {rows: [{region: EU}]}}
  - {name: another, caller: {user: bo}, table: sales.returns, expect: {verdict: denied}}
"""


def test_a_column_may_follow_the_name_of_its_own_table_only(tmp_path):
    (tmp_path / "policies.yaml").write_text(POLICIES)
    (tmp_path / "cases.yaml").write_text(CASES)
    result = CliRunner().invoke(main, ["test", str(tmp_path / "cases.yaml"), f"--policies={tmp_path}/policies.yaml"])
    assert "2 passed, 0 failed" in result.output
