"""The command `iceveil import`."""

import codecs
import sys
from pathlib import Path
from typing import Literal

import click

from iceveil.api import Deployment, pass_deployment, printable
from iceveil_plugins.importers.draft import Draft, Line


@click.command("import")
@click.argument("system", type=click.Choice(["snowflake", "databricks", "ranger"], case_sensitive=False))
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--warehouse", metavar="NAME", help="The database or catalog to leave out of tables' names.")
@click.option(
    "--table-case",
    type=click.Choice(["upper", "lower"]),
    help="How the Iceberg catalog spells Snowflake's unquoted names. Default: grants cover both.",
)
@pass_deployment
def import_policies(
    deployment: Deployment,
    system: Literal["snowflake", "databricks", "ranger"],
    files: tuple[Path, ...],
    warehouse: str | None,
    table_case: str | None,
) -> None:
    """Convert Snowflake, Databricks or Ranger policies.

    Prints a policies.yaml. A restriction that cannot be carried over denies its tables, and a grant that would be
    wider here is left out. The exit status is then 1.
    """
    # These import sqlglot, which `iceveil --help` should not wait for.
    from iceveil_plugins.importers.ddl import import_ddl
    from iceveil_plugins.importers.ranger import import_ranger

    if table_case and system != "snowflake":
        raise click.UsageError("--table-case is for Snowflake alone.")
    draft, texts = Draft(deployment.check_expression), {str(file): _read(file) for file in files}
    if system == "ranger":
        import_ranger(texts, draft, warehouse)
    else:
        import_ddl(system, texts, draft, warehouse, table_case)
    click.echo(draft.as_yaml().encode(), nl=False)
    notes = [(line, f"note: {message}") for line, message in sorted(draft.notes)]
    for line, message in notes + sorted(draft.refusals):
        click.echo(printable(f"{line}: {message}"), err=True)
    sys.exit(1 if draft.refusals else 0)


def _read(file: Path) -> str:
    data = file.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        line = Line(str(file), data.count(b"\n", 0, error.start) + 1)
        raise line.unreadable("this is not UTF-8 text", "save the file as UTF-8") from None
    # Files that were joined have a byte order mark where each began.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
