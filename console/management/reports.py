"""Print what a change of configuration did, or would do."""

import click

from tooling.configuration import Report

_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def show(report: Report, *, dry_run: bool = False) -> None:
    for change in report.changes:
        for line in change.lines():
            click.secho(line, fg=_COLOURS[line.lstrip()[0]])
    for warning in report.warnings:
        click.secho(f"Warning: {warning}", fg="yellow", err=True)
    count = f"{len(report.changes)} change{'s' * (len(report.changes) > 1)}"
    click.echo(
        "No changes." if not report.changes else f"Dry run: {count}, not applied." if dry_run else f"Applied {count}."
    )
