"""Fetches the parts of an HLS playlist over https, in FFmpeg's place.

FFmpeg verifies the certificate of the URL that it is given, but not for the playlists and segments that it
fetches next. So it gets those from here, as open files. No error quotes a URL, which may hold a secret.
"""

import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(error, HTTPError):
            error.close()
            why = f"the server returned {error.code}"
        elif isinstance(cause, ssl.SSLCertVerificationError):
            why = f"its certificate is not trusted ({cause.verify_message})"
        elif isinstance(cause, str):
            why = "it is encrypted, or not at an https URL"
        else:
            why = getattr(cause, "strerror", None) or type(cause).__name__
        raise ValueError(f"cannot read a part of the playlist: {why}") from None


class _Part:
    def __init__(self, response: HTTPResponse) -> None:
        self._response = response

    def read(self, size: int) -> bytes:
        with _translated():
            return self._response.read1(size)

    def close(self) -> None:
        self._response.close()


class PlaylistFetcher:
    """Raises ValueError. Only the server that a URL's password was given for gets that password."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._tls = ssl.create_default_context()
        self._passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()

    def resolved(self, url: str) -> str:
        """After any redirections, since a playlist's entries are relative to where it ends up."""
        with self._get(url, {}) as response:
            return response.url

    def open(self, url: str, _flags: int, options: Mapping[str, str]) -> _Part:
        """PyAV's `io_open`. The options have offsets if a segment is a range of a file."""
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        response = self._get(url, headers)
        if headers and response.status != 206:
            response.close()
            raise ValueError("cannot read a part of the playlist: the server does not give ranges")
        return _Part(response)

    def _get(self, url: str, headers: dict[str, str]) -> HTTPResponse:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if parts.username is not None:
            self._passwords.add_password(None, host, unquote(parts.username), unquote(parts.password or ""))
        # With no handler for any other scheme, nothing can lead to a local file or to plain http.
        opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.HTTPSHandler(context=self._tls),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPDigestAuthHandler(self._passwords),
            urllib.request.HTTPBasicAuthHandler(self._passwords),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
        ):
            opener.add_handler(handler)
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers=headers)
        with _translated():
            response: HTTPResponse = opener.open(request, timeout=self._timeout_s)
        return response
