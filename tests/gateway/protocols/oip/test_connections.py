"""Callers that connect and go quiet, and a gateway that is short of descriptors."""

import resource
import select
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from subprocess import check_output

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2

from inferlane_gateway.protocols.oip import limits
from tests.support.gateway import (
    call,
    gateway_in_thread,
    gateway_process,
    http_request,
    http_response,
    narrow_connection,
)
from tests.support.gateway_callers import grpc_output, grpc_request, grpc_stub
from tests.support.graphs import assert_same, normal
from tests.support.service import until

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def connect(stack, address, data=b""):
    host, port = address.split(":")
    connection = stack.enter_context(socket.create_connection((host, int(port)), 30))
    connection.sendall(data)
    return connection


def wait_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass


def test_the_soft_limit_is_raised():
    program = """
from resource import *
from inferlane_transport.descriptors import raise_descriptor_limit
setrlimit(RLIMIT_NOFILE, (64, 512))
raise_descriptor_limit()
print(getrlimit(RLIMIT_NOFILE))"""
    assert check_output([sys.executable, "-c", program], text=True) == "(512, 512)\n"


def test_idle_connections_are_closed_and_busy_ones_are_not(gateway, mlp, monkeypatch):
    for name in ("HTTP_IDLE_S", "GRPC_IDLE_S", "GRPC_HANDSHAKE_S", "GRPC_MESSAGE_S"):
        monkeypatch.setattr(limits, name, 0.5)
    x, done = normal(1, 8), threading.Event()
    request = http_request("pairs", {"x": x})
    with gateway_in_thread(gateway.endpoint) as at, ExitStack() as stack, grpc_stub(at["grpc"]) as stub:
        stack.callback(done.set)
        # The model holds this request until another comes.
        waiting = connect(stack, at["http"], request)
        # The kernel takes the whole of this response, and the caller has yet to read it.
        unread = stack.enter_context(narrow_connection(at["http"]))
        unread.sendall(http_request("mlp", {"x": (rows := normal(20_000, 8))}))
        stream = stub.ModelStreamInfer(grpc_request("mlp", {"x": x}) for _ in [0] if done.wait(30))
        idle = [connect(stack, at["http"], data) for data in (b"", LIVE, LIVE[:20], request[:-5])]
        idle += (connect(stack, at["grpc"], data) for data in (b"", HTTP2_PREFACE[:9]))
        dribbling = connect(stack, at["http"], LIVE[:-2] + b"X: ")
        with suppress(ConnectionError):
            for _ in range(600):
                if select.select([dribbling], [], [], 0.05)[0]:
                    break
                dribbling.sendall(b"x")
        dribbling.settimeout(1)
        for connection in (dribbling, *idle):
            wait_closed(connection)
        with grpc.insecure_channel(at["grpc"], [("grpc.enable_http_proxy", 0)]) as channel:
            silent = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
            with pytest.raises(grpc.RpcError, match="no whole request came"):
                silent((b"" for _ in [0] if done.wait(30)), 30)
        done.set()
        unread.sendall(LIVE)
        with unread.makefile("rb") as file:
            assert_same(http_response(file), mlp(rows))
            assert b" 200 " in file.readline()
        assert_same(grpc_output(next(stream)), mlp(x))
        assert_same(grpc_output(stub.ModelInfer(grpc_request("pairs", {"x": x}), 30)), mlp(x))
        assert_same(http_response(stack.enter_context(waiting.makefile("rb"))), mlp(x))


def test_a_grpc_connection_without_calls_is_closed_unnoticed(gateway, monkeypatch):
    monkeypatch.setattr(limits, "GRPC_IDLE_S", 0.3)
    with (
        gateway_in_thread(gateway.endpoint) as at,
        grpc.insecure_channel(at["grpc"], [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
        assert service_pb2.ServerLiveResponse.FromString(live(b"", 30)).live
        until(lambda: not connections_to(at["grpc"]))
        assert service_pb2.ServerLiveResponse.FromString(live(b"", 30)).live


def connections_to(address):
    port = int(address.split(":")[1])
    return [each for each in psutil.Process().net_connections() if each.raddr and each.laddr.port == port]


def test_at_the_limit_idle_connections_give_way(gateway, monkeypatch, caplog):
    monkeypatch.setattr(limits, "http_connections", lambda: 8)
    monkeypatch.setattr(limits, "grpc_connections", lambda: 4)
    with gateway_in_thread(gateway.endpoint) as at, ExitStack() as stack:
        for _ in range(12):
            connect(stack, at["http"])
            last = connect(stack, at["grpc"])
        wait_closed(last)
        assert call(at["http"], "GET", "/v2/health/live")[0] == 200
        assert len(connections_to(at["http"])) <= 8 and len(connections_to(at["grpc"])) == 4
    assert caplog.text.count("closes idle connections") == 1


@contextmanager
def descriptors_left(process, count):
    before = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + count, before[1]))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, before)


def test_out_of_descriptors_it_serves_on_and_says_so_once(gateway):
    logged = len(gateway.log)
    with descriptors_left(gateway_process(gateway), 20), ExitStack() as stack:
        for _ in range(30):
            connect(stack, gateway.at["http"])
        assert call(gateway.at["http"], "GET", "/v2/health/ready")[0] == 200
    until(lambda: "Too many open files" in gateway.log[logged:])
    assert len(gateway.log[logged:].splitlines()) == 1
