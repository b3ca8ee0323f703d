from django.apps import AppConfig

from console import logs


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        from tooling import logged  # It needs the models, which do not exist when logging is set up.

        logs.Lines.ids, logs.Lines.redact = logged.ids, logged.redact
