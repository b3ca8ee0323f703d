"""Notifications (the `[notices.NAME]` entries): their list, their delivery log, and an admin's forms."""

import functools
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django_htmx.http import reswap, retarget, trigger_client_event

from console.forms import validated
from console.presenters import paging
from console.templatetags.links import entry_url
from console.views import config_edit
from console.views.base import PageRequest, page, redirect_back
from tooling import notifications
from tooling.config import snapshot_store
from tooling.core import config_validation
from tooling.core.config_schema import NOTIFICATION_TYPES
from tooling.core.errors import NotFound
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Delivery
from tooling.runtime import secret_values

ROWS = 30
EVENTS = {
    "held": "A call waits for approval",
    "unknown": "An outcome is unknown",
    "quarantine": "A tool or instructions are quarantined",
    "flip": "A check flips",
}

_warnings = functools.lru_cache(maxsize=1)(config_validation.warnings)


def _secret_field(label: str, help_text: str) -> forms.CharField:
    widget = forms.TextInput({"autocomplete": "off", "spellcheck": "false", "class": "code"})
    return forms.CharField(label=label, help_text=help_text, required=False, max_length=2000, widget=widget)


class NotificationForm(forms.Form):
    """Where a notification is sent, and for which events."""

    name = forms.CharField(max_length=64)
    version = forms.IntegerField(min_value=0, max_value=10**9, widget=forms.HiddenInput)
    url = _secret_field("Slack or mail", "A Slack webhook's address, or mailtos://user:password@host?to=team@host")
    webhook = _secret_field("Or a webhook", "It gets JSON, signed as Standard Webhooks says.")
    secret = _secret_field("The webhook's signing secret", "In base64, as from: openssl rand -base64 32")
    events = forms.MultipleChoiceField(
        label="When", choices=EVENTS, required=False, widget=forms.CheckboxSelectMultiple
    )
    kinds = forms.CharField(
        label="And these kinds of event",
        required=False,
        max_length=2000,
        help_text="For a webhook only. With commas between, as in: config.changed, call.*",
    )
    approvers = forms.CharField(
        label="Only held calls for",
        required=False,
        help_text="Groups of approvers, with commas between. Empty for all.",
    )


def _summary(snapshot: ConfigSnapshot, name: str) -> dict[str, Any]:
    """Describe a notification without revealing its address."""
    spec = snapshot.notices[name]
    if spec.webhook or spec.host_only:
        channel = "webhook" if spec.webhook else "Apprise"
    else:  # The scheme names the service, and is no secret.
        scheme, found, _ = str(secret_values.resolve(snapshot, f"notices.{name}", spec).url).partition("://")
        channel = scheme if found and not scheme.startswith("http") else "Apprise"
    return {
        "name": name,
        "spec": spec,
        "channel": channel,
        "warnings": _warnings(snapshot).get(f"notices.{name}", ()),
    }


def _delivery_log(request: PageRequest, **only: str) -> dict[str, Any]:
    """Return the context of `notifications/log.html`."""
    deliveries = paging.newest_first(Delivery.objects.filter(**only), request.GET.get("cursor", ""), ROWS)
    return {"deliveries": deliveries, "pending": any(row.due_at for row in deliveries)}


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the notifications and their recent deliveries."""
    if request.htmx.target == "deliveries":
        return render(request, "notifications/log.html", _delivery_log(request))
    snapshot = snapshot_store.get_fresh()
    return render(
        request,
        "notifications/list.html",
        {"notices": [_summary(snapshot, n) for n in snapshot.notices], **_delivery_log(request)},
    )


@page(Right.READ)
def show(request: PageRequest, name: str) -> HttpResponse:
    """Show a notification's deliveries and its form."""
    if request.htmx.target == "deliveries":
        return render(request, "notifications/log.html", _delivery_log(request, notice=name))
    entry = config_edit.entry_context("notices", name)
    row = entry["entry"]
    snapshot = snapshot_store.get_fresh()
    if row is None or name not in snapshot.notices:
        raise NotFound("There is no such notification.")
    spec = snapshot.notices[name]
    initial = {"name": name, "version": row.version, "events": spec.events, "approvers": ", ".join(spec.approvers)}
    form = NotificationForm(initial=initial | {"kinds": ", ".join(spec.kinds)})
    form.fields["name"].widget = forms.HiddenInput()
    for key in ("url", "webhook", "secret"):
        form.fields[key].widget.attrs["placeholder"] = "Stored. Leave this empty to keep it." if key in row.spec else ""
    context = {"notice": _summary(snapshot, name), "row": row, "form": form, **_delivery_log(request, notice=name)}
    return render(request, "notifications/show.html", entry | context)


@page(Right.ADMINISTER, "GET", "POST")
def save(request: PageRequest) -> HttpResponse:
    """Show an empty form, or save a new or edited notification."""
    if request.method != "POST":
        form = NotificationForm(initial={"version": 0, "events": NOTIFICATION_TYPES})
        return render(request, "notifications/new.html", {"form": form})
    values = validated(NotificationForm(request.POST))
    values["approvers"] = values["approvers"].replace(",", " ").split()
    values["kinds"] = values["kinds"].replace(",", " ").split() if "kinds" in request.POST else None
    config_edit.warn(request, notifications.save(values["name"], values, request.user, values["version"]))
    return redirect_back(request, "Saved. Send a test to see that it arrives.", entry_url("notices", values["name"]))


@page(Right.ADMINISTER, "POST")
def send_test(request: PageRequest, name: str) -> HttpResponse:
    """Send a test. Over htmx only the delivery log is redrawn, so that an unsaved edit stays."""
    notifications.send_test(name, request.user)
    text = "A test of the saved settings is on its way. The delivery log shows how it goes."
    if not request.htmx:
        return redirect_back(request, text)
    toast = render(request, "parts/toast.html", {"text": text, "level": "success"})
    return trigger_client_event(reswap(retarget(toast, "#toasts"), "beforeend"), "test-sent")


@page(Right.ADMINISTER, "POST")
def remove(request: PageRequest, name: str) -> HttpResponse:
    notifications.remove(name, request.user, config_edit.shown_version(request))
    return redirect_back(request, f"Removed {name}.", reverse("notices-list"))
