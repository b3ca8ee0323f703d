"""Django's settings, from the `TOOLCRIB_*` variables that docs/configuration.md lists."""

from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import environ
from django import conf
from django.utils.functional import lazy

from console import environment, home

env = environment.read()

try:
    HOME = env.home.expanduser().resolve()
except (OSError, RuntimeError) as error:
    environment.refuse_home(error)
SECRET_KEY = "" if home.is_put_off else home.create(HOME)

PUBLIC_URL = env.public_url or env.listen_url
BROKER_URL = env.broker_url
NAME_LENGTH = env.name_length
MAX_CALLS = env.max_calls
MAX_SHARE = max(MAX_CALLS // 2, 1)  # the quota of one agent, one upstream or one hanging function
SANDBOX_SECONDS = env.sandbox_seconds
SANDBOX_MEGABYTES = env.sandbox_megabytes
RETENTION_DAYS = env.retention_days
SEARCH_MODEL = env.search_model
TRACE_URL = env.trace_url
TRACE_CONTENT = env.trace_content
OIDC_ISSUER = env.oidc_issuer
OIDC_CLIENT_ID = env.oidc_client_id
OIDC_CLIENT_SECRET = env.oidc_client_secret
OIDC_CLAIM = env.oidc_claim
OIDC_ROLES = env.oidc_roles
CLIENT_METADATA_HOSTS = env.client_metadata_hosts

if env.database_url:
    _database = environ.Env.db_url_config(env.database_url)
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
    # Detect a host that has vanished within seconds. The system's default takes a quarter of an hour.
    _timeouts = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
    _database["OPTIONS"] = _timeouts | _database.get("OPTIONS", {})
# Connections are kept open, because pages run on a fixed set of threads (console/server/page_threads.py).
DATABASES = {"default": _database | {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}}

_public = urlsplit(PUBLIC_URL)
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", _public.netloc.removesuffix(f":{_public.port}")]
CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
# The toolkit cannot see that oauth_validator.py detects a reused refresh token, and that oauth_clients.py allows an
# http redirect only to loopback.
SILENCED_SYSTEM_CHECKS = ["oauth2_provider.W007", "oauth2_provider.W008"]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _public.scheme == "https"
if SESSION_COOKIE_SECURE:  # TLS ends at a reverse proxy, whose X-Forwarded-Proto uvicorn reads.
    SECURE_HSTS_SECONDS = 365 * 86400
    # Redirecting to HTTPS is the proxy's job, and the domain's other hosts may not use HTTPS.
    SILENCED_SYSTEM_CHECKS += ["security.W005", "security.W008", "security.W021"]
SESSION_COOKIE_NAME = "toolcrib_login"
CSRF_COOKIE_NAME = "toolcrib_csrf"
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
    "oauth2_provider",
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
    "console.views.base.TimeZoneMiddleware",
]
ROOT_URLCONF = "console.urls"
USE_I18N = False
TIME_ZONE = "UTC"

AUTH_USER_MODEL = "tooling.Person"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator", "OPTIONS": options}
    for name, options in (
        ("MinimumLength", {"min_length": 12}),
        ("UserAttributeSimilarity", {}),
        ("CommonPassword", {}),
        ("NumericPassword", {}),
    )
]
# A lock is on a name and an address together, so that a stranger cannot lock a person out from elsewhere.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_RESET_ON_SUCCESS = True
AXES_CLIENT_IP_CALLABLE = "console.views.login.client_address"
AXES_LOCKOUT_CALLABLE = "console.views.login.locked_out"
AXES_DISABLE_ACCESS_LOG = True  # The ledger has the logins.
AXES_VERBOSE = False
# django-axes stores the fields of a failed login form, except these.
AXES_SENSITIVE_PARAMETERS = ["username", "ip_address", "csrfmiddlewaretoken", "old_password", "new_password", "again"]
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "overview"
CSRF_FAILURE_VIEW = "console.views.errors.csrf_failure"

SIGN_IN_SCOPE = "mcp"
SIGN_IN_CODE_SECONDS = 300
SIGN_IN_APP_SCHEMES = ["cursor", "vscode", "vscode-insiders"]
OAUTH2_PROVIDER = {
    "OAUTH2_VALIDATOR_CLASS": "tooling.accounts.oauth_validator.Validator",
    "ACCESS_TOKEN_GENERATOR": "tooling.accounts.oauth_validator.new_access_token",
    "REFRESH_TOKEN_GENERATOR": "tooling.accounts.oauth_validator.new_refresh_token",
    "OIDC_ISS_ENDPOINT": lazy(lambda: conf.settings.PUBLIC_URL, str)(),  # `serve` changes it once it knows its port.
    "SCOPES": {SIGN_IN_SCOPE: "Call an agent's tools"},
    "AUTHORIZATION_CODE_EXPIRE_SECONDS": SIGN_IN_CODE_SECONDS,
    "ACCESS_TOKEN_EXPIRE_SECONDS": 3600,
    "ALLOWED_REDIRECT_URI_SCHEMES": ["https", "http", *SIGN_IN_APP_SCHEMES],
    "ALLOW_LOCALHOST_LOOPBACK": True,
    "CIMD_ENABLED": True,
    "CIMD_METADATA_FETCHER": "tooling.accounts.oauth_clients.MetadataFetcher",
    "CIMD_REGISTRATION_PERMISSION_CLASSES": ["oauth2_provider.cimd.HostAllowlistCIMDPermission"],
    "CIMD_ALLOWED_HOSTS": CLIENT_METADATA_HOSTS,
    "CIMD_MAX_CONCURRENT_FETCHES": 2,  # Each holds one of the threads that serve pages.
    "COMPLIANT_BCP_RFC9700_ACCESS_TOKEN_TRANSPORT": True,
    "COMPLIANT_BCP_RFC9700_AUTHZ_RESPONSE_ISS": True,
    "COMPLIANT_BCP_RFC9700_IMPLICIT_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PASSWORD_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PKCE_METHOD": True,
    "COMPLIANT_BCP_RFC9700_TOKEN_STORAGE": True,
}

# A wheel carries these inside the package; a checkout has them at its root.
_package = Path(__file__).parent
ASSETS = _package / "_assets" if (_package / "_assets").exists() else _package.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["console.templatetags.console", "console.templatetags.links"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "console.views.base.context",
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

LOGGING_CONFIG = "console.logging_config.configure"
LOGGING = {"level": env.log_level, "format": env.log_format or ""}
