"""The demo's policies, for tests that start from them."""

from importlib.resources import files

import yaml

from tests.support.deployment import merged

FULL, RESTRICTED, MASKED = "FULL_ROLE", "RESTRICTED_ROLE", "****@****.***"

_STARTER = (files("iceveil.cli") / "starter" / "policies.yaml").read_text()


def story_policies(*grants, **changes):
    """With these grants added, and `changes` laid over the rest."""
    starter = yaml.safe_load(_STARTER)
    return merged(starter, changes | {"grants": [*starter["grants"], *grants]})


def grant(role, tables, *privileges):
    return {"roles": [role], "tables": [tables], "privileges": list(privileges)}


def column(catalog, table, name, **scan):
    """One column's values, sorted, as a PyIceberg client reads them."""
    return sorted(catalog.load_table(table).scan(**scan).to_arrow()[name].to_pylist(), key=str)
