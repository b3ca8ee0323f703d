"""A process on a test's home that evaluates one expression a line, with `tooling`'s modules and `models` in scope."""

import builtins
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
django.setup()

from django.conf import settings

from console.management import home
from tooling import configuration, keys, models, people

PASSWORD = "a test's password"


def apply(file):
    return configuration.apply_file(Path(file)).warnings


def add_user(name, role, groups):
    """With the password above. Gives a token."""
    people.add(name, role, "test", groups)
    people.set_password(models.Person.objects.get(username=name), "test", PASSWORD)
    return keys.issue("user", name, "test")


def log_in(name):
    from django.test import Client

    client = Client()
    client.force_login(models.Person.objects.get(username=name), "django.contrib.auth.backends.ModelBackend")
    return client.cookies[settings.SESSION_COOKIE_NAME].value


class Scope(dict):
    def __missing__(self, name):
        if name in globals() or hasattr(builtins, name):
            raise KeyError(name)
        return importlib.import_module(f"tooling.{name}")


if __name__ == "__main__":
    home.migrate()
    for line in sys.stdin:
        try:
            answer = {"value": eval(json.loads(line), globals(), Scope(settings=settings))}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer, default=str), flush=True)
