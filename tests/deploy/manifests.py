"""The Kubernetes objects, read from their files or built by kustomize, and their pods as local processes."""

import base64
import re
import subprocess
from pathlib import Path

import yaml

from tests.deploy.hosts import Host, parse
from tests.support.programs import program


def _generated(kind, entry, folder):
    data = {Path(file).name: (folder / file).read_text() for file in entry["files"]}
    if kind == "Secret":
        data = {name: base64.b64encode(text.encode()).decode() for name, text in data.items()}
    return {"kind": kind, "metadata": {"name": entry["name"]}, "data": data}


def read(folder):
    """What a kustomization lists and generates, without its patches, labels and new names."""
    plan, objects = yaml.safe_load((folder / "kustomization.yaml").read_text()), []
    for path in (folder / name for name in plan["resources"]):
        objects += read(path) if path.is_dir() else yaml.safe_load_all(path.read_text())
    objects += [_generated("ConfigMap", entry, folder) for entry in plan.get("configMapGenerator", ())]
    return objects + [_generated("Secret", entry, folder) for entry in plan.get("secretGenerator", ())]


def build(folder):
    done = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def of_kind(objects, *kinds):
    found = [entry for entry in objects if entry["kind"] in kinds]
    assert found, kinds
    return found


def named(objects, kind, name):
    [found] = [entry for entry in of_kind(objects, kind) if entry["metadata"]["name"] == name]
    return found


def workloads(objects, command=None):
    found = [Workload(entry, objects) for entry in of_kind(objects, "StatefulSet", "Deployment")]
    return [workload for workload in found if command in (None, workload.arguments[0])]


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


class Workload:
    """A StatefulSet or a Deployment, with its one container."""

    def __init__(self, manifest, objects):
        self.manifest, self._objects = manifest, objects
        self.name = manifest["metadata"]["name"]
        template = manifest["spec"]["template"]
        self.labels, self.pod = template["metadata"]["labels"], template["spec"]
        [self.container] = self.pod["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        variables = {entry["name"]: entry["value"] for entry in self.container.get("env", ())}
        self.arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in self.container["args"]
        ]

    @property
    def flags(self):
        return parse(self.arguments)

    @property
    def files(self):
        """The text of each mounted file, by its path in the container."""
        volumes, files = {volume["name"]: volume for volume in self.pod["volumes"]}, {}
        for mount in self.container["volumeMounts"]:
            volume, data = volumes[mount["name"]], {}
            if "configMap" in volume:
                data = named(self._objects, "ConfigMap", volume["configMap"]["name"])["data"]
            elif "secret" in volume:
                encoded = named(self._objects, "Secret", volume["secret"]["secretName"])["data"]
                data = {name: base64.b64decode(text).decode() for name, text in encoded.items()}
            files |= {f"{mount['mountPath']}/{name}": text for name, text in data.items()}
        return files


class Pod(Host):
    """One replica. It sees only what its manifest mounts, and the image's model."""

    def __init__(self, workload, root):
        super().__init__(root)
        self.workload = workload
        self.add_model("/models")
        # The kubelet mounts each file as a link into a hidden folder.
        for path, text in workload.files.items():
            self.write(Path(path).parent / "..data" / Path(path).name, text)
            self.path(path).symlink_to(Path("..data", Path(path).name))

    def start(self, brokers=()):
        """The brokers' addresses stand in for the name of their headless service."""
        arguments = []
        for word in self.workload.arguments:
            if found := re.fullmatch(r"(--\w+=tcp://)inferlane-broker:(\d+)", word):
                arguments += [found[1] + broker.address(int(found[2])) for broker in brokers]
            else:
                arguments.append(word)
        return self.run(arguments)

    def probe(self, kind):
        """Its port and its path."""
        target = self.workload.container[f"{kind}Probe"]["httpGet"]
        return self.workload.ports[target["port"]], target["path"]
