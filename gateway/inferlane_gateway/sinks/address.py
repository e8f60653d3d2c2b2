"""Reads a sink's URL. No error quotes it, since a mistyped URL may have its password anywhere."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

from inferlane_schemas.config.urls import expanded
from inferlane_schemas.errors import SetupError

Kind = Literal["mqtt", "redis"]

# Each scheme's kind, whether it has TLS, and its default port.
_SCHEMES: dict[str, tuple[Kind, bool, int]] = {
    "mqtt": ("mqtt", False, 1883),
    "mqtts": ("mqtt", True, 8883),
    "redis": ("redis", False, 6379),
    "rediss": ("redis", True, 6379),
    "valkey": ("redis", False, 6379),
    "valkeys": ("redis", True, 6379),
}
_DEFAULT_PREFIX = "inferlane"


@dataclass(frozen=True)
class Address:
    kind: Kind
    tls: bool
    host: str
    port: int
    database: int
    # What topics or keys start with.
    prefix: str
    user: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address_of(url: str) -> Address:
    scheme, _, rest = expanded(url).partition("://")
    if scheme.lower() not in _SCHEMES:
        raise SetupError("its url must start with one of " + ", ".join(f"{name}://" for name in _SCHEMES))
    kind, tls, default_port = _SCHEMES[scheme.lower()]
    # People leave a password's @, / and # unescaped, so the credentials reach to the last @.
    credentials, _, place = rest.rpartition("@")
    user, colon, password = credentials.partition(":")
    if kind == "redis" and not colon:
        # As redis-cli reads it.
        user, password = "", user
    if "?" in place or "#" in place:
        raise SetupError("its url takes no ? or # after the host; options are keys of the sink's table")
    host, port, path = _split(place)
    database = 0
    first, _, after = path.partition("/")
    if kind == "redis" and first.isdecimal():
        database, path = int(first), after
    prefix = unquote(path) or _DEFAULT_PREFIX
    if kind == "mqtt" and ("+" in prefix or "#" in prefix or not prefix.isprintable()):
        raise SetupError("its url's path starts each MQTT topic, and cannot have +, # or control characters")
    try:
        user, password = unquote(user, errors="strict"), unquote(password, errors="strict")
    except UnicodeError:
        raise SetupError("its url's user or password is not UTF-8; write a % in them as %25") from None
    return Address(kind, tls, host, port or default_port, database, prefix, user or None, password or None)


def _split(place: str) -> tuple[str, int | None, str]:
    try:
        parts = urlsplit("//" + place)
        if parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
            return parts.hostname, parts.port, parts.path.strip("/")
    except ValueError:
        pass
    raise SetupError("its url has no valid host and port; write SCHEME://USER:PASSWORD@HOST:PORT/PATH")
