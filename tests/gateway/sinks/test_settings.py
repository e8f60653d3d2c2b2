"""A sink's URL and its other keys."""

import sys
import traceback
from dataclasses import astuple
from pathlib import Path

import pytest

from inferlane_gateway.sinks.address import address_of
from inferlane_gateway.sinks.mqtt import topic_of
from inferlane_gateway.sinks.run import check_sink
from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.errors import SetupError


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://host", ("mqtt", False, "host", 1883, 0, "inferlane", None, None)),
        ("MQTTS://me:p@/#?:@[::1]/1/b%40/", ("mqtt", True, "::1", 8883, 0, "1/b@", "me", "p@/#?:")),
        ("mqtt://token@host:1", ("mqtt", False, "host", 1, 0, "inferlane", "token", None)),
        ("redis://word@host/2", ("redis", False, "host", 6379, 2, "inferlane", None, "word")),
        ("valkeys://me:${WORD}@host/2/site", ("redis", True, "host", 6379, 2, "site", "me", "%41@/")),
    ],
)
def test_urls(url, expected, monkeypatch):
    monkeypatch.setenv("WORD", "%41@/")
    assert astuple(address_of(url)) == expected


@pytest.mark.parametrize(
    ("url", "keys", "advice"),
    [
        ("http://me:secret@host", {}, "must start with one of mqtt://"),
        ("me:secret@host", {}, "must start with"),
        ("mqtt://me:secret", {}, "no valid host and port"),
        ("mqtt://me:secret@", {}, "no valid host and port"),
        ("mqtt://me:secret@a..b", {}, "no valid host and port"),
        ("mqtt://me:secret@[::1", {}, "no valid host and port"),
        ("mqtt://me:secret%ff@host", {}, "%25"),
        ("redis://host?password=secret", {}, "takes no ?"),
        ("mqtt://me:secret@host/a/+", {}, "cannot have +"),
        ("mqtt://me:${NO_SUCH_WORD}@host", {}, "not set in the environment"),
        ("mqtt://host", {"streams": [""]}, "is empty"),
        ("redis://:secret@host", {"tls_ca": Path("ca.pem")}, "start it with rediss://"),
        ("mqtts://host", {"tls_ca": Path("missing.pem")}, "cannot use tls_ca missing.pem"),
        ("rediss://host", {"tls_cert": Path(__file__)}, "cannot use tls_cert"),
        ("rediss://host", {"tls_key": Path("key.pem")}, "tls_key needs tls_cert"),
    ],
)
def test_a_mistake_names_the_sink_and_never_the_password(url, keys, advice):
    with pytest.raises(SetupError) as caught:
        check_sink("events", SinkConfig(**{"url": url, "streams": ["door"]} | keys))
    assert str(caught.value).startswith('sink "events": ') and advice in str(caught.value)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "inferlane_gateway.sinks.redis_streams", raising=False)
    with pytest.raises(SetupError, match=r"inferlane\[redis\]"):
        check_sink("events", SinkConfig(url="valkey://host", streams=["door"]))


def test_a_streams_name_is_one_level_of_a_topic():
    assert topic_of("a/b", "+/#%\n\uffff é") == "a/b/%2B%2F%23%25%0A%EF%BF%BF é"
