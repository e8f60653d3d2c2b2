"""CURVE key files. They are ZeroMQ certificates, which its libraries in other languages read too."""

import os
from collections.abc import Iterable
from pathlib import Path

import zmq
from zmq.utils import z85

from inferlane_schemas.errors import SetupError
from inferlane_transport.dialing import Credentials

PUBLIC_SUFFIX = ".key"
SECRET_SUFFIX = ".key_secret"


def generate(folder: Path, name: str) -> tuple[Path, Path]:
    """Write a new pair and return its public and its secret file. Never overwrites."""
    from zmq.auth import create_certificates

    paths = folder / (name + PUBLIC_SUFFIX), folder / (name + SECRET_SUFFIX)
    if taken := [path for path in paths if path.exists()]:
        raise SetupError(f"{taken[0]} exists; choose another name, or delete it first")
    umask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        create_certificates(folder, name)
        paths[0].chmod(0o644)
    except OSError as error:
        raise SetupError(f"cannot write keys to {folder}: {error.strerror}") from None
    finally:
        os.umask(umask)
    return paths


def _read(path: Path) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    if not path.is_file():
        raise SetupError(f"key file {path} does not exist; make one with `inferlane keygen`")
    try:
        public, secret = load_certificate(path)
        if any(key and len(z85.decode(key)) != 32 for key in (public, secret)) or not public:
            raise ValueError
    except OSError as error:
        raise SetupError(f"cannot read key file {path}: {error.strerror or error}") from None
    except (ValueError, KeyError, IndexError):
        raise SetupError(f"{path} is not a key file; make one with `inferlane keygen`") from None
    return public, secret


def read_pair(path: Path) -> tuple[bytes, bytes]:
    _, secret = _read(path)
    if not secret:
        raise SetupError(f"{path} holds only a public key; give the {SECRET_SUFFIX} file")
    return zmq.curve_public(secret), secret


def read_allowed(places: Iterable[Path]) -> dict[Path, bytes]:
    """The public key in each of these files, and in each .key file of these folders."""
    try:
        files = [
            file
            for place in places
            for file in (sorted(place.iterdir()) if place.is_dir() else [place])
            if file == place or file.suffix.lower() == PUBLIC_SUFFIX
        ]
    except OSError as error:
        raise SetupError(f"cannot read the keys in {error.filename}: {error.strerror}") from None
    return {file: _read(file)[0] for file in files}


def read_credentials(key: str | Path | None, broker_key: str | Path | None) -> Credentials | None:
    if key is None and broker_key is None:
        return None
    if key is None or broker_key is None:
        raise SetupError("give both your own secret key and the broker's public key, or neither")
    return Credentials(*read_pair(Path(key)), broker=_read(Path(broker_key))[0])
