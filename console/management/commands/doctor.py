"""`toolcrib doctor`: print the findings of `doctor_checks`."""

import djclick as click
from django.template.defaultfilters import pluralize

from console import home
from console.logging_config import printable
from console.management import doctor_checks
from console.management.doctor_checks import Level

_COLOURS = {Level.OK: "green", Level.NOTE: "yellow", Level.FAULT: "red"}


@click.command()
def command() -> None:
    """Check the database, broker, workers, upstreams and exporter."""
    home.ensure()
    faults = 0
    for subject, finding in doctor_checks.examine():
        mark = click.style(f"{finding.level:<5}", fg=_COLOURS[finding.level], bold=True)
        click.echo(f"{mark}  {subject}: {printable(finding.text)}")
        if finding.remedy:
            click.echo(f"       {finding.remedy}")
        if finding.level == Level.FAULT:
            faults += 1
    if faults:
        raise click.ClickException(f"Found {faults} fault{pluralize(faults)}.")
    click.echo("Found no fault.")
