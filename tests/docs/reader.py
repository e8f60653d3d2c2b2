"""Follows a page of the manual: runs its commands and its code, in order, as a reader would."""

import os
import re
import shlex
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.programs import own_network
from tests.support.service import COMMAND, Process, output, script

# These install what the tests already run in. `make demo` has tests of its own.
_SET_UP = {"make", "pip", "."}
# Commands that keep their terminal, and what each prints once the reader may go on.
_KEEP_RUNNING = {"serve": "ready: ", "consume": "subscribed"}

_HOLD_LOOPBACK_UP = """
    import fcntl, socket, struct, sys
    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    print("up")
    sys.stdin.read()
"""


@contextmanager
def _private_loopback():
    """Gives the prefix that runs a command in one new network namespace, where the default ports are free."""
    with script(_HOLD_LOOPBACK_UP, prefix=own_network()) as holder:
        holder.expect(r"\Aup$")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def _steps(page):
    """Each block's language and text, with the paragraph before it. Shell blocks come a line at a time."""
    paragraph = ""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "inline":
            paragraph = token.content
        elif token.type == "fence":
            for text in token.content.splitlines() if token.info == "sh" else [token.content]:
                yield token.info, text, paragraph


def follow(page: Path, folder: Path, **variables) -> dict[str, str]:
    """What each step printed, by its program or subcommand. A block of Python is under `code`."""
    printed, running = {}, {}
    options = {"cwd": folder, "env": os.environ | {"no_proxy": "127.0.0.1"} | variables}
    with _private_loopback() as inside, ExitStack() as stack:
        for language, text, paragraph in _steps(page):
            if language == "toml":
                (folder / re.search(r"Save this as `(.+?)`", paragraph)[1]).write_text(text)
                continue
            if language == "python":
                printed["code"] = output("-c", text, command=[*inside, sys.executable], **options)
                continue
            assert language == "sh", f"{page.name} has a block of {language!r}, which cannot be run"
            program, *arguments = shlex.split(text, comments=True)
            if program in _SET_UP:
                continue
            if program == "python":
                # A script may download a model, so it stays outside the namespace.
                printed[program] = output(*arguments, command=[sys.executable], timeout=800, **options)
            elif program != "inferlane":
                printed[program] = output(*arguments, command=[*inside, program], **options)
            elif (name := arguments[0]) in _KEEP_RUNNING:
                process = Process(*arguments, command=[*inside, *COMMAND], **options)
                running[name] = stack.enter_context(process)
                process.expect(_KEEP_RUNNING[name])
            else:
                printed[name] = output(*arguments, command=[*inside, *COMMAND], **options)
        for name, process in reversed(running.items()):
            assert (process.stop() if name == "serve" else process.wait()) == 0, process.log
            printed[name] = process.log
    return printed
