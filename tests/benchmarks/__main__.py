"""`make bench`: prints each figure as a ratio to a baseline of the same run."""

import os
import tempfile
from pathlib import Path

import click

from tests.benchmarks import builds, reads, report, scale, throughput
from tests.benchmarks.rig import Rig
from tests.support.aws import OFFLINE_AWS

MEASURES = {
    measure.__name__: measure
    for measure in (
        builds.cold_plans,
        reads.whole_reads,
        builds.partial_plans,
        scale.small_files,
        throughput.exempt_loads,
        throughput.loads_during_a_build,
        scale.memory,
        scale.many_policies,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MEASURES)))
@click.option("--rows", default=10_000_000, help="Of the workload. The other tables grow with it.")
@click.option("--runs", default=5, help="Each figure is the median of this many.")
@click.option("--chart", type=click.Path(path_type=Path), help="Write an SVG chart here.")
def main(names: tuple[str, ...], rows: int, runs: int, chart: Path | None) -> None:
    """Run the named measures, or all."""
    os.environ.update(OFFLINE_AWS)
    figures = []
    click.echo(report.HEADER)
    with tempfile.TemporaryDirectory(prefix="iceveil-bench-") as folder:
        rig = Rig(Path(folder), rows, runs)
        with rig.serving():
            for name in names or MEASURES:
                for figure in MEASURES[name](rig):
                    figures.append(figure)
                    click.echo(report.table_row(figure))
    if chart:
        chart.write_text(report.chart(figures), "utf-8")


if __name__ == "__main__":
    main()
