"""The console's pages. Each module lists its own routes, in `urlpatterns`."""

import importlib
import pkgutil

from django.urls import URLPattern, URLResolver


def routes() -> list[URLPattern | URLResolver]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [route for module in modules for route in getattr(module, "urlpatterns", ())]
