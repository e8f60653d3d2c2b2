"""Runs a command in this process, which spares importing the runtime's tools again."""

from typer.testing import CliRunner

from inferlane_cli.main import app
from inferlane_schemas.errors import SetupError


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def error_of(*arguments):
    """What the command would print as its one line of error."""
    error = invoke(*arguments).exception
    assert isinstance(error, SetupError) and "\n" not in str(error), repr(error)
    return str(error)
