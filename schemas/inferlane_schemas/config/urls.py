"""URLs from the configuration, which may take secrets from the environment and must never show them."""

import os
import re
from urllib.parse import quote

from inferlane_schemas.errors import SetupError, printable

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@")
# A query or a fragment. Some cameras also take settings in the path, as in /user=admin&password=secret.
_SETTINGS = re.compile(r"[?#]|[^/?#]*=")


def scheme_of(url: str) -> str | None:
    """In lower case. None for a file's path."""
    return found[1].lower() if (found := _SCHEME.match(url)) else None


def expanded(url: str) -> str:
    """With each `${NAME}` from the environment, escaped in the credentials and the query.

    Raises SetupError.
    """
    if "${" in _VARIABLE.sub("", url):
        raise SetupError(
            "its url has a ${ that starts no variable; write ${NAME}, with letters, digits and _"
        )
    start, end = found.span() if (found := _CREDENTIALS.search(url)) else (0, 0)

    def value(variable: re.Match[str]) -> str:
        if (text := os.environ.get(variable[1])) is None:
            raise SetupError(f"its url uses {variable[0]}, which is not set in the environment")
        is_field = start <= variable.start() < end or "?" in url[: variable.start()]
        return quote(os.fsencode(text), safe="") if is_field else text

    return _VARIABLE.sub(value, url)


def shown(url: str) -> str:
    """For logs and errors: without credentials and settings, even if the URL is malformed."""
    scheme = found[0] if (found := _SCHEME.match(url)) else ""
    # People leave a password's @, / and # unescaped, so the credentials reach to the last @.
    hidden, at, rest = url.removeprefix(scheme).rpartition("@")
    if re.search(r"[/?].*=", hidden, re.DOTALL):
        # The @ may be within a setting, and what follows it may be secret too.
        return f"{scheme}***"
    return printable(f"{scheme}{at and '***@'}{_SETTINGS.split(rest)[0]}")
