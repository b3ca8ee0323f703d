"""Django's settings, from the `TOOLCRIB_*` variables that docs/configuration.md lists."""

import os
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import environ
import filelock
import platformdirs

env = environ.Env()

HOME = Path(env.str("TOOLCRIB_HOME", "") or platformdirs.user_data_dir("toolcrib")).expanduser().resolve()
HOME.mkdir(mode=0o700, parents=True, exist_ok=True)


def _generated_secret(path: Path) -> str:
    with filelock.FileLock(HOME / "setup.lock", mode=0o600):
        if not path.exists():
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_urlsafe(48))
                file.flush()
                os.fsync(file.fileno())
    return path.read_text().strip()


SECRET_KEY = env.str("TOOLCRIB_SECRET_KEY", "") or _generated_secret(HOME / "secret.key")
# `serve` fills in TOOLCRIB_LISTEN_URL for its own processes.
PUBLIC_URL = (env.str("TOOLCRIB_PUBLIC_URL", "") or env.str("TOOLCRIB_LISTEN_URL", "http://127.0.0.1:8000")).rstrip("/")
BROKER_URL = env.str("TOOLCRIB_BROKER_URL", "")
NAME_LENGTH = min(max(env.int("TOOLCRIB_NAME_LENGTH", 48), 16), 64)
MAX_CALLS = env.int("TOOLCRIB_MAX_CALLS", 1024)
RETENTION_DAYS = env.float("TOOLCRIB_RETENTION_DAYS", 0)
TRACE_URL = env.str("TOOLCRIB_TRACE_URL", "")  # with {trace_id} in it
TRACE_CONTENT = env.bool("TOOLCRIB_TRACE_CONTENT", False)

if database_url := env.str("TOOLCRIB_DATABASE_URL", ""):
    _database = env.db_url_config(database_url)
else:
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(HOME / "toolcrib.sqlite3")}
if _database["ENGINE"].endswith("sqlite3"):
    _pragmas = "auto_vacuum=INCREMENTAL", "journal_mode=WAL", "synchronous=FULL", "journal_size_limit=67108864"
    _database["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
        "init_command": ";".join(f"PRAGMA {pragma}" for pragma in _pragmas),
    }
else:
    _database["OPTIONS"] = {"connect_timeout": 5, **_database.get("OPTIONS", {})}
DATABASES = {"default": _database}

_public = urlsplit(PUBLIC_URL)
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", _public.netloc.removesuffix(f":{_public.port}")]
CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _public.scheme == "https"
if SESSION_COOKIE_SECURE:  # TLS ends at a reverse proxy, whose X-Forwarded-Proto uvicorn reads.
    SECURE_HSTS_SECONDS = 365 * 86400
    # Redirecting to HTTPS is the proxy's job, and the domain's other hosts are not ours to speak for.
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W008", "security.W021"]
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = "toolcrib_login", "toolcrib_csrf"
SESSION_COOKIE_AGE = 12 * 3600
DATA_UPLOAD_MAX_MEMORY_SIZE = 4 * 1024 * 1024

INSTALLED_APPS = [
    "console",
    "tooling",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django.contrib.humanize",
    "django_htmx",
    "ninja",
    "axes",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "axes.middleware.AxesMiddleware",
    "console.views.frame.ReaderZone",
]
ROOT_URLCONF = "console.urls"
USE_I18N = False
TIME_ZONE = "UTC"

AUTH_USER_MODEL = "tooling.Person"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
LOGIN_URL = "/login"
LOGIN_REDIRECT_URL = "/"
CSRF_FAILURE_VIEW = "console.views.errors.csrf_failure"

# A wheel carries these inside the package; a checkout has them at its root.
_package = Path(__file__).parent
ASSETS = _package / "_assets" if (_package / "_assets").exists() else _package.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["console.templatetags.console"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "console.views.frame.context",
            ],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True
CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": ["'self'"],
        "img-src": ["'self'", "data:"],
        "base-uri": ["'none'"],
        "form-action": ["'self'"],
        "frame-ancestors": ["'none'"],
        "object-src": ["'none'"],
    }
}

LOGGING_CONFIG = "console.logs.configure"
LOGGING = {"level": env.str("TOOLCRIB_LOG_LEVEL", "INFO").upper(), "format": env.str("TOOLCRIB_LOG_FORMAT", "")}
