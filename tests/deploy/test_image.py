"""The Dockerfile, as far as it can be checked without a container engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from inferlane_worker.devices.builds import plan
from tests.deploy import hosts, manifests
from tests.deploy.hosts import DEPLOY, ROOT

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
CONTEXT = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)


def steps(stage, instruction):
    """The operands of this instruction, in a stage and the stages that it is built on."""
    stages = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", DOCKERFILE.replace("\\\n", " "), re.MULTILINE):
        if word == "FROM":
            base, name = rest.split(" AS ")
            current = stages[name] = list(stages.get(base, ()))
        elif word == instruction:
            current.append(rest)
    return stages[stage]


def test_the_context_holds_what_the_wheel_needs():
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "constraints.txt", PROJECT["project"]["readme"]}
    assert set(CONTEXT) == needed | {package.partition("/")[0] for package in packages}


@pytest.mark.parametrize("stage", ["cpu", "cuda"])
def test_an_image_has_the_command_the_model_and_the_user_that_pods_expect(stage, kustomization):
    [entry], [default], [user] = (steps(stage, word) for word in ("ENTRYPOINT", "CMD", "USER"))
    assert json.loads(entry)[-1] in PROJECT["project"]["scripts"]
    hosts.parse(json.loads(default))
    [(source, folder)] = [step.split() for step in steps(stage, "COPY") if not step.startswith("--from")]
    assert (ROOT / source).is_file() and source.partition("/")[0] in CONTEXT
    for config in ("kubernetes", "compose"):
        models = tomllib.loads((DEPLOY / config / "inferlane.toml").read_text())["models"]
        assert [model["path"] for model in models.values()] == [folder + (ROOT / source).name]
    for workload in manifests.workloads(manifests.read(kustomization)):
        assert "{runAsUser}:{runAsGroup}".format(**workload.pod["securityContext"]) == user


def test_the_cuda_image_installs_a_runtime_that_exists():
    [(name, default)] = [step.split("=") for step in steps("cuda", "ARG")]
    words = shlex.split(steps("cuda", "RUN")[-1].replace(f"${name}", default))
    given = hosts.parse(words[words.index("inferlane") + 1 :])
    assert plan(given["kind"], given["cuda"]).requirements[0].startswith("onnxruntime-gpu==")


def test_every_tag_is_this_version():
    texts = [DOCKERFILE, hosts.MANUAL.read_text(), (DEPLOY / "compose" / "compose.yaml").read_text()]
    tags = {tag for text in texts for tag in re.findall(r"inferlane(?:-cuda)?:(\d+\.[\d.]+)", text)}
    images = yaml.safe_load((DEPLOY / "kubernetes" / "kustomization.yaml").read_text())["images"]
    assert tags | {image["newTag"] for image in images} == {PROJECT["project"]["version"]}


@pytest.mark.external
@pytest.mark.timeout(900)
def test_the_build_step_installs_a_working_command_from_the_context_alone(tmp_path):
    source, target = tmp_path / "src", tmp_path / "inferlane"
    source.mkdir()
    for name in CONTEXT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    [step] = steps("build", "RUN")
    step = re.sub("/src|/opt/inferlane", lambda found: f"{tmp_path}/{found[0].rpartition('/')[2]}", step)
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    subprocess.run(step, shell=True, check=True, env=os.environ | {"PATH": path}, timeout=700)
    shutil.rmtree(source)
    subprocess.run([target / "bin" / "python", "-c", "import aiohttp, av, cv2, grpc"], check=True)
    [default] = steps("cpu", "CMD")
    subprocess.run(
        [target / "bin" / "inferlane", *json.loads(default)], check=True, cwd=tmp_path, timeout=120
    )
