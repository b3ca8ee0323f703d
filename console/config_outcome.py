"""The outcome of a change of configuration as JSON, which the API returns and the commands print."""

from collections.abc import Iterator

from django.conf import settings
from django.urls import reverse

from tooling.config import sources
from tooling.config.apply import Report
from tooling.config.files import Applied
from tooling.core.jsontext import Json
from tooling.operations import replay


def of_file(applied: Applied, *, dry_run: bool = False) -> Json:
    """Describe what applying a file did. For a dry run, also replay recent calls against the new rules."""
    report = applied.report
    return {
        "dry_run": dry_run,
        "version": report.version + bool(report.changes and not dry_run),
        "changes": [change._asdict() for change in report.changes],
        "diff": [line for change in report.changes for line in change.lines()],
        "undone": [
            {"kind": edit.kind, "name": edit.name, **author} for edit in applied.undone for author in edit.authors
        ],
        "warnings": applied.warnings,
        "notes": applied.notes,
        "tests": applied.tests,
        "replay": list(_replay_lines(report)) if dry_run and report.changes else [],
    }


def of_edits(report: Report) -> Json:
    """Describe edits that came from no configuration file."""
    notes = report.notes + sources.overwrite_warnings(report.changes)
    return of_file(Applied(report, warnings=report.warnings, notes=notes))


def _replay_lines(report: Report) -> Iterator[str]:
    """Yield which recent calls the new configuration would have decided differently."""
    replayed = replay.of_recent_calls(report.before, report.after)
    if replayed.counts or any(change.kind == "rules" for change in report.changes):
        yield f"{replayed.summary} {replayed.caveat}".strip()
    if replayed.denials_lost:
        yield replayed.denials_lost
    if replayed.spared:
        rules = [change for change in report.changes if change.kind == "rules"]
        yield replayed.approvals_spared(
            "With this rule" if len(rules) == 1 and rules[0].after else "With these changes"
        )
    for title, _, calls in replayed.groups:
        for call in calls[:3]:
            yield f"    {title}: {call.tool} {settings.PUBLIC_URL}{reverse('receipts-detail', args=[call.id])}"
