"""The policies under which the interop tests run."""

from tests.interop.zoo import EMAIL_MASK, ROW_FILTER, ZOO

EXEMPT = "FULL_ROLE"
RESTRICTED = "RESTRICTED_ROLE"
READER = "READER_ROLE"
LOCKED = "LOCKED_ROLE"
NO_GRANT = "STRANGER_ROLE"
# What a refused write to a scratch table must name.
SCRATCH_POLICY = "scratch_rows|scratch_email"


def policies() -> dict:
    """policies.yaml: the story's tables, the zoo, `scratch.*` under the usual policy, and `open.*` under none."""
    masks = {
        "mask_email": {
            "expression": f"CASE WHEN is_role_in_session('{EXEMPT}') THEN val ELSE '****@****.***' END",
            "attach": [{"table": "demo.user_info", "column": "email"}],
        },
        "scratch_email": _policy(EMAIL_MASK, table="scratch.*", column="email"),
    }
    row_filters = {
        "public_only": {
            "expression": f"is_role_in_session('{EXEMPT}') OR visibility = 'PUBLIC'",
            "attach": [{"table": "demo.regions"}],
        },
        "scratch_rows": _policy(ROW_FILTER, table="scratch.*"),
    }
    for number, table in enumerate(ZOO):
        row_filters[f"zoo_rows_{number}"] = _policy(table.row_filter, table=table.policy_name)
        for index, (column, mask) in enumerate(table.masks.items()):
            masks[f"zoo_mask_{number}_{index}"] = _policy(mask, table=table.policy_name, column=column)
    return {
        "grants": [
            {"roles": [EXEMPT], "tables": ["**"], "privileges": ["write", "manage"]},
            {"roles": [RESTRICTED, LOCKED], "tables": ["**"], "privileges": ["write"]},
            {"roles": [READER], "tables": ["**"], "privileges": ["read"]},
            {"roles": [RESTRICTED], "tables": ["open.*"], "privileges": ["manage"]},
        ],
        "denies": {"stolen_laptop": {"roles": [LOCKED], "tables": ["**"], "reason": "Locked by security"}},
        "masks": masks,
        "row_filters": row_filters,
    }


def _policy(expression: str, **attachment: str) -> dict:
    return {"expression": expression, "except_roles": [EXEMPT], "attach": [attachment]}
