"""URLs from the configuration, which may take secrets from the environment and must never show them."""

import os
import re
from urllib.parse import quote

from inferlane_schemas.errors import SetupError

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# People leave a password's @, / and # unescaped, so the credentials reach to the last @.
_CREDENTIALS = re.compile(r"(?<=://).*@", re.DOTALL)


def expanded(url: str) -> str:
    """With each `${NAME}` from the environment, escaped where it is a credential. Raises SetupError."""
    start, end = found.span() if (found := _CREDENTIALS.search(url)) else (0, 0)

    def value(variable: re.Match[str]) -> str:
        if (text := os.environ.get(variable[1])) is None:
            raise SetupError(f"its url uses {variable[0]}, which is not set in the environment")
        return quote(text, safe="") if start <= variable.start() < end else text

    return _VARIABLE.sub(value, url)


def shown(url: str) -> str:
    """For logs and errors: without credentials, and without the query, where cameras take them too."""
    return _CREDENTIALS.sub("***@", url).partition("?")[0]
