"""The home directory and its secret key, which loading the settings creates unless that has been put off."""

import os
import secrets
from pathlib import Path

import filelock
from django.conf import settings

from console import environment, logging_config

is_put_off = False  # set by the `toolcrib` program, since `--help` and some commands need no home


def create(folder: Path) -> str:
    """Create the home if it is new, and return the secret key."""
    env = environment.read()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = env.secret_key or _generated_secret(folder / "secret.key")
        environment.configure_libraries(env, folder)
    except (OSError, RuntimeError) as error:
        environment.refuse_home(error)
    return key


def ensure() -> None:
    """Create the home now, if that was put off. Until then, reading `settings.SECRET_KEY` raises."""
    global is_put_off
    folder = settings.HOME
    if is_put_off:
        settings.SECRET_KEY = create(folder)
        is_put_off = False
        logging_config.configure(settings.LOGGING)  # so that the log redacts the key


def _generated_secret(path: Path) -> str:
    """Read the secret key from its file, generating it on first use."""
    with filelock.FileLock(path.with_name("setup.lock"), mode=0o600):
        if not path.exists():
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_urlsafe(48))
                file.flush()
                os.fsync(file.fileno())
    return path.read_text().strip()
