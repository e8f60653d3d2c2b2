"""A real kube-apiserver and its etcd, on loopback. There is no kubelet, so no pod runs."""

import json
import secrets
import subprocess
from contextlib import contextmanager

import yaml

from tests.deploy.hosts import Host
from tests.support.programs import program
from tests.support.service import Process, until


class ApiServer:
    def __init__(self, folder):
        self._folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def kubectl(self, *arguments, objects=()):
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._folder / 'cache'}"]
        return subprocess.run(
            [program("kubectl"), *flags, *map(str, arguments)],
            input=yaml.safe_dump_all(objects),
            capture_output=True,
            text=True,
            timeout=60,
        )

    def must(self, *arguments, objects=()):
        done = self.kubectl(*arguments, objects=objects)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def dry_run(self, objects):
        flags = ["--dry-run=server", "--server-side", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("apply", *flags, "-f", "-", objects=objects)


@contextmanager
def api_server(folder):
    etcd, kube_apiserver, openssl = map(program, ("etcd", "kube-apiserver", "openssl"))
    host, server, token = Host(folder), ApiServer(folder), secrets.token_hex()
    store, peer, address = f"http://{host.address(2379)}", f"http://{host.address(2380)}", host.address(6443)
    subprocess.run([openssl, "genrsa", "-out", folder / "accounts.pem", "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{address}", "certificate-authority": str(folder / "tls/apiserver.crt")}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    server.kubeconfig.write_text(json.dumps(kubeconfig))
    etcd_flags = [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    flags = [
        f"--etcd-servers={store}",
        f"--bind-address={host.ip}",
        f"--advertise-address={host.ip}",
        f"--secure-port={address.rpartition(':')[2]}",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder / 'tls'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--service-account-issuer=https://{address}",
        f"--service-account-key-file={folder / 'accounts.pem'}",
        f"--service-account-signing-key-file={folder / 'accounts.pem'}",
    ]
    with Process(*etcd_flags, command=[etcd]) as database:
        host.wait_for(2379, "/health", database)
        with Process(*flags, command=[kube_apiserver]) as process:
            process.expect("Serving securely")
            until(lambda: server.kubectl("get", "--raw=/readyz").returncode == 0, 90)
            yield server
