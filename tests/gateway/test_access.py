"""Starting, stopping, and who gets in."""

import asyncio
import os
import shutil
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from inferlane import AsyncClient
from inferlane_cli.commands import gateway as command
from inferlane_gateway.access import Access
from inferlane_gateway.server import serving
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.errors import SetupError
from inferlane_transport.keys import generate
from tests.support.gateway import OIP, addresses, call, serve_with_gateway
from tests.support.graphs import assert_same, normal
from tests.support.service import ANY_PORT, Process, cli, is_running, until

BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 8], "data": [0] * 8}]}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_and_a_token(gateway, mlp, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    flags = ("--connect", gateway.endpoint, *OIP, "--tls-cert", cert, "--tls-key", key)
    with Process("gateway", *flags, env=os.environ | {"INFERLANE_TOKEN": "s3cret"}) as process:
        process.expect("listening: http at https://")
        at = addresses(process)
        clients = {
            tritonclient.http: tritonclient.http.InferenceServerClient(
                at["http"], ssl=True, insecure=True, ssl_context_factory=lambda: trusting(cert)
            ),
            tritonclient.grpc: tritonclient.grpc.InferenceServerClient(
                at["grpc"], ssl=True, root_certificates=cert
            ),
        }
        for module, client in clients.items():
            x = module.InferInput("x", [1, 8], "FP32").set_data_from_numpy(normal(1, 8))
            assert client.is_server_live() and client.is_server_ready()
            result = client.infer("mlp", [x], headers={"authorization": "Bearer s3cret"})
            assert_same(result.as_numpy("y"), mlp(normal(1, 8)))
            many = module.InferInput("x", [100_000, 8], "FP32").set_data_from_numpy(normal(100_000, 8))
            result = client.infer("mlp", [many], headers={"authorization": "Bearer s3cret"})
            assert_same(result.as_numpy("y"), mlp(normal(100_000, 8)))
            for headers in (None, {"authorization": "Bearer wrong"}, {"authorization": "s3cret"}):
                for method, arguments in ((client.infer, ([x],)), (client.get_model_config, ())):
                    with pytest.raises(InferenceServerException) as caught:
                        method("mlp", *arguments, headers=headers)
                    assert caught.value.status() in ("401", "StatusCode.UNAUTHENTICATED")
            client.close()
        assert process.stop() == 0 and "s3cret" not in process.log


def trusting(cert):
    import gevent.ssl

    context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cert)
    context.check_hostname = False
    return context


@pytest.mark.parametrize("listener", ["http", "grpc", "frigate", "imagezmq"])
def test_beyond_loopback_needs_a_token_or_insecure(gateway, listener, monkeypatch):
    # No interface has this address, which is reserved for examples: past the check, binding fails.
    takes_token = listener in ("http", "grpc")
    config = GatewayConfig(**{listener: "192.0.2.1:0" if takes_token else "tcp://192.0.2.1:*"})

    async def refusal(insecure):
        with pytest.raises(SetupError) as caught:
            async with serving(AsyncClient(gateway.endpoint), config, insecure, 0):
                pass
        return str(caught.value)

    assert "--insecure" in asyncio.run(refusal(insecure=False))
    assert "cannot listen" in asyncio.run(refusal(insecure=True))
    monkeypatch.setenv("INFERLANE_TOKEN", "s3cret")
    assert ("cannot listen" if takes_token else "--insecure") in asyncio.run(refusal(insecure=False))


@pytest.mark.parametrize(
    ("content", "text"), [(None, "cannot read"), ("\n", "one word"), ("a b", "one word")]
)
def test_a_bad_token_file_never_means_no_token(tmp_path, content, text):
    if content:
        (tmp_path / "token").write_text(content)
    with pytest.raises(SetupError, match=text):
        Access(GatewayConfig(token_file=tmp_path / "token"), insecure=False)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda module: None)
    with pytest.raises(SetupError, match=r"inferlane\[gateway\]"):
        command.check_extra(GatewayConfig(grpc=":0"))


def test_a_taken_port_fails_serve_with_one_error(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = ("--bind", ANY_PORT, "--metrics", "127.0.0.1:0", "--workers", 1, "--grpc", address)
        done = cli("serve", models / "mlp.onnx", *flags)
    [error] = (line for line in done.stderr.splitlines() if " INFO " not in line)
    assert (
        done.returncode == 1 and error.startswith(f"error: cannot listen on {address}") and "--grpc" in error
    )


def test_serve_with_keys_replaces_its_gateway_and_takes_it_along(models, tmp_path):
    _, secret = generate(tmp_path, "broker")
    config = tmp_path / "config.toml"
    config.write_text(f'models.mlp.path = "{models}/mlp.onnx"\nsecurity.key = "{secret}"')
    with serve_with_gateway(config, "--http", "127.0.0.1:0") as service:

        def answers():
            with suppress(ConnectionError):
                return call(service.at["http"], "POST", "/v2/models/mlp/infer", BODY)[0] == 200

        def child():
            [found] = (c for c in psutil.Process(service.pid).children() if c.net_connections("tcp"))
            return found

        assert answers()
        child().kill()
        service.expect("gateway stopped")
        until(answers)
        second = child()
        service.stop(signal.SIGKILL)
        until(lambda: not is_running(second.pid))


def test_a_stopping_gateway_finishes_what_it_holds(gateway):
    with Process("gateway", "--connect", gateway.endpoint, "--http", ":0") as process:
        process.expect("http at http://127.0.0.1:")
        address = addresses(process)["http"]
        with ThreadPoolExecutor() as pool, gateway.client() as client:
            held = pool.submit(call, address, "POST", "/v2/models/pairs/infer", BODY)
            until(lambda: client.status()["pending"] == 1)
            process.popen.terminate()
            until(lambda: call(address, "GET", "/v2/health/ready")[0] == 503)
            assert call(address, "POST", "/v2/models/mlp/infer", BODY)[0] == 503
            client.infer("pairs", normal(1, 8))
            assert held.result()[0] == 200
        assert process.popen.wait(30) == 0
