"""Mosquitto and Valkey on loopback, with a reader for each, and sinks that run in a thread."""

import getpass
import json
import socket
import subprocess
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import pbkdf2_hmac
from urllib.parse import quote

import redis
from paho.mqtt.client import Client as MqttClient
from paho.mqtt.enums import CallbackAPIVersion

from inferlane_gateway.sinks.run import run_sink
from inferlane_schemas.config.sinks import SinkConfig
from tests.support.programs import program
from tests.support.service import until

PASSWORD = "s3cr@t/#:+word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def certificate(folder):
    """A self-signed certificate for 127.0.0.1, and its key."""
    files = folder / "cert.pem", folder / "key.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run([program("openssl"), *make.split(), *names], check=True, capture_output=True)
    return files


@contextmanager
def sink(service, url, streams, resume=None, **keys):
    stopping = threading.Event()
    config = SinkConfig(url=url, streams=streams, **keys)
    with service.client() as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_sink, "events", config, client, stopping, resume)
        try:
            yield
        finally:
            stopping.set()
            running.result(10)


def strict_json(payload):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(payload, parse_constant=refuse)


def ranges(records):
    """A result as its seq, and a gap as its first and last."""
    return [(r["gap"]["first"], r["gap"]["last"]) if "gap" in r else r["seq"] for r in records]


def covered(records):
    """Every seq of the results and gaps. An open gap covers none."""
    spans = ((r["seq"], r["gap"]["last"] if "gap" in r else r["seq"]) for r in records)
    return [seq for first, last in spans if last is not None for seq in range(first, last + 1)]


class Server:
    """Wants PASSWORD, and keeps its data through `stop` and `start`. With `tls`, a second port has TLS."""

    def __init__(self, folder, *settings, tls=False):
        self.folder, self.port, self.tls_port = folder, free_port(), free_port()
        self.cert, self.key = certificate(folder) if tls else (None, None)
        self._config = folder / "server.conf"
        self._config.write_text("\n".join([*settings, *self._settings(), ""]))

    def url(self, password=PASSWORD, tls=False, host="127.0.0.1", port=None):
        place = f"{host}:{port or (self.tls_port if tls else self.port)}"
        return f"{self.scheme}{'s' * tls}://{self.user}:{quote(password, safe='${}')}@{place}/site"

    def start(self):
        log = self.folder / "server.log"
        with log.open("w") as file:
            self.process = subprocess.Popen(self._command(), stdout=file, stderr=file, cwd=self.folder)
        until(lambda: self.ready in log.read_text(), 10, log.read_text)

    def stop(self):
        self.process.terminate()
        self.process.wait(10)

    def until_seq(self, stream, seq):
        """The stream's records, once they cover that seq."""
        until(lambda: seq in covered(self.records(stream)), what=lambda: ranges(self.records(stream)))
        return self.records(stream)

    def __enter__(self):
        self.start()
        self._open_reader()
        return self

    def __exit__(self, *_):
        self._close_reader()
        self.process.kill()
        self.process.wait()


class Valkey(Server):
    scheme, user, ready = "redis", "", "Ready to accept connections"

    def records(self, stream):
        return [strict_json(fields[b"json"]) for _, fields in self.redis.xrange(f"site:{stream}")]

    def _command(self):
        return [program("valkey-server"), self._config]

    def _settings(self):
        yield from ("bind 127.0.0.1", f"port {self.port}", f'requirepass "{PASSWORD}"', "save 3600 1")
        if self.cert:
            yield from (f"tls-port {self.tls_port}", f"tls-key-file {self.key}")
            yield from (f"tls-cert-file {self.cert}", f"tls-ca-cert-file {self.cert}", "tls-auth-clients yes")

    def _open_reader(self):
        self.redis = redis.Redis("127.0.0.1", self.port, password=PASSWORD, protocol=2)

    def _close_reader(self):
        self.redis.close()


class Mosquitto(Server):
    scheme, user, ready = "mqtt", "camera", " running"

    def records(self, stream):
        return [record for _, record in self.received if record["stream"] == stream]

    def _command(self):
        return [program("mosquitto"), "-c", self._config]

    def _settings(self):
        passwords = self.folder / "passwords"
        # As mosquitto_passwd writes it.
        salt = b"twelve bytes"
        digest = pbkdf2_hmac("sha512", PASSWORD.encode(), salt, 101)
        passwords.touch(0o600)
        passwords.write_bytes(b"%b:$7$101$%b$%b\n" % (self.user.encode(), b64encode(salt), b64encode(digest)))
        yield from (f"user {getpass.getuser()}", f"password_file {passwords}", "persistence true")
        yield from ("max_queued_messages 0", "set_tcp_nodelay true", f"listener {self.port} 127.0.0.1")
        if self.cert:
            yield from (f"listener {self.tls_port} 127.0.0.1", f"keyfile {self.key}")
            yield from (f"certfile {self.cert}", f"cafile {self.cert}", "require_certificate true")

    def _open_reader(self):
        self.received, subscribed = [], threading.Event()
        reader = self._reader = MqttClient(CallbackAPIVersion.VERSION2, "reader", clean_session=False)
        reader.username_pw_set(self.user, PASSWORD)
        reader.reconnect_delay_set(1, 1)
        reader.on_message = lambda _, __, got: self.received.append((got.topic, strict_json(got.payload)))
        reader.on_subscribe = lambda *_: subscribed.set()
        reader.connect("127.0.0.1", self.port)
        reader.subscribe("site/+", qos=1)
        reader.loop_start()
        assert subscribed.wait(10)

    def _close_reader(self):
        self._reader.disconnect()
        self._reader.loop_stop()
