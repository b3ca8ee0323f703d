"""The `TOOLCRIB_*` variables. A bad one ends the program with a line that names it, and never shows its value."""

import importlib.util
import os
import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from console import broker_url
from tooling.core import roles


def refuse(name: str, fault: str) -> NoReturn:
    """Exit with a message that names the variable."""
    raise SystemExit(f"Error: TOOLCRIB_{name.upper()}: {fault}.")


def refuse_home(error: Exception) -> NoReturn:
    refuse("home", f"it cannot be used ({error}); name a folder of yours")


def _url_validator(*schemes: str) -> AfterValidator:
    """Return a validator that accepts a complete URL with one of these schemes."""

    def check(url: str) -> str:
        try:
            parts = urlsplit(url)
            is_complete = parts.port != 0 and (parts.hostname or not parts.scheme.startswith("http"))
        except ValueError:
            raise ValueError("its host or port is malformed; percent-encode any / # or ? in a password") from None
        if not (is_complete and url.startswith(tuple(f"{scheme}://" for scheme in schemes))):
            raise ValueError(f"write a whole address that starts with {' or '.join(f'{s}://' for s in schemes)}")
        return url

    return AfterValidator(check)


def _origin(url: str) -> str:
    """Normalise a URL to its origin, and reject one that has anything more."""
    parts = urlsplit(url)
    if parts.path.strip("/") or parts.query or parts.fragment or parts.username:
        raise ValueError("write only a scheme, a host and a port, since Toolcrib is served at the root of its host")
    return f"{parts.scheme}://{parts.netloc.lower()}".removesuffix(":443" if parts.scheme == "https" else ":80")


def _has_trace_id(url: str) -> str:
    if "{trace_id}" not in url:
        raise ValueError("put {trace_id} where a trace's id goes")
    return url


def _broker_url(url: str) -> str:
    """Accept a broker's URL, or several with semicolons between, as sentinels are listed."""
    check: Any = _url_validator("redis", "rediss", "redis+socket", "sentinel", "amqp", "amqps").func
    for one in re.split(r";(?=[\w+]+://)", url):
        check(one)
    broker_url.celery_settings(url)
    return url


def _certificates(path: Path) -> Path:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path.expanduser())
    except (OSError, RuntimeError):
        raise ValueError("name a readable file of PEM certificates") from None
    return path.expanduser()


def _hosts(text: str) -> list[str]:
    """Read host names with commas between, or the word `none`."""
    hosts = [host.strip() for host in text.lower().split(",")]
    if not all(re.fullmatch(r"(\.?[a-z0-9-]+)(\.[a-z0-9-]+)*", host) for host in hosts):
        raise ValueError("write host names with commas between, as in claude.ai,.example.com, or the word none")
    return [] if hosts == ["none"] else hosts


_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_WEB = _url_validator("https", "http")
Origin = Annotated[str, _WEB, AfterValidator(_origin)]


class Environment(BaseModel):
    """The variables, by their lower-case names without the prefix."""

    home: Path = Path(platformdirs.user_data_dir("toolcrib"))
    secret_key: str = ""
    public_url: Origin = ""
    listen_url: str = "http://127.0.0.1:8000"  # `serve` fills this in for its own processes.
    database_url: Annotated[str, _url_validator("postgresql", "postgres", "sqlite")] = ""
    broker_url: Annotated[str, AfterValidator(_broker_url)] = ""
    ca_bundle: Annotated[Path, AfterValidator(_certificates)] | None = None
    name_length: int = Field(48, ge=16, le=64)
    max_calls: int = Field(1024, ge=1)
    sandbox_seconds: float = Field(10, gt=0, le=3600)
    sandbox_megabytes: int = Field(128, ge=1)
    retention_days: float = Field(0, ge=0, le=36_500)
    search_model: str = ""
    trace_url: Annotated[str, _WEB, AfterValidator(_has_trace_id)] = ""
    trace_content: bool = False
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(str.upper)] = "INFO"
    log_format: Annotated[Literal["text", "json"] | None, BeforeValidator(str.lower)] = None
    oidc_issuer: Annotated[str, _WEB] = ""
    oidc_client_id: str = ""
    oidc_client_secret: str = ""
    oidc_claim: str = "groups"
    oidc_roles: Annotated[list[roles.Membership], BeforeValidator(roles.read_memberships)] = []
    client_metadata_hosts: Annotated[list[str], BeforeValidator(_hosts)] = ["claude.ai", "chatgpt.com", "vscode.dev"]


def configure_libraries(env: Environment, home: Path) -> None:
    """Set the variables by which Apprise, Authlib and the trace exporter skip ~/.netrc and trust the CA bundle."""
    os.environ.setdefault("NETRC", os.devnull)
    if not env.ca_bundle:
        return
    import certifi  # Few installations need it.

    # These variables replace what is trusted, so their file must also hold what was trusted without them.
    trusted = [ssl.get_default_verify_paths().cafile, os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where()]
    files = [Path(name) for name in (*trusted, str(env.ca_bundle)) if name and Path(name).is_file()]
    certificates = dict.fromkeys(found for file in files for found in _CERTIFICATE.findall(file.read_bytes()))
    draft = home / f"trusted-certificates.{os.getpid()}"
    draft.write_bytes(b"\n".join(certificates) + b"\n")
    combined = draft.replace(home / "trusted-certificates.pem")
    os.environ["REQUESTS_CA_BUNDLE"] = os.environ["SSL_CERT_FILE"] = str(combined)


def read() -> Environment:
    """Read and validate the variables. An empty one counts as unset."""
    given = {name: value for name in Environment.model_fields if (value := os.environ.get(f"TOOLCRIB_{name.upper()}"))}
    try:
        env = Environment.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        refuse(str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ").replace("Input should", "it should"))
    if any(name.startswith("oidc_") for name in given):
        for name in ("oidc_issuer", "oidc_client_id", "oidc_roles"):
            if name not in given:
                refuse(name, "single sign-on needs it too")
    for name, start, module, extra in (
        ("database_url", "postgres", "psycopg", "postgres"),
        ("broker_url", "redis", "redis", "postgres"),
        ("broker_url", "sentinel", "redis", "postgres"),
        ("oidc_issuer", "http", "authlib", "oidc"),
    ):
        if given.get(name, "").startswith(start) and not importlib.util.find_spec(module):
            refuse(name, f"it needs the extra {extra}; install toolcrib[{extra}]")
    return env
