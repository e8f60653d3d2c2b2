import shutil

import pytest

from tests.deploy import manifests
from tests.deploy.hosts import DEPLOY, make_keys


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("operator"))


@pytest.fixture(scope="session")
def kustomization(tmp_path_factory, keys):
    """A copy of deploy/kubernetes, with new keys in place of any real ones."""
    folder = tmp_path_factory.mktemp("deploy") / "kubernetes"
    shutil.copytree(DEPLOY / "kubernetes", folder, ignore=shutil.ignore_patterns("keys"))
    shutil.copytree(keys, folder / "keys")
    return folder


@pytest.fixture(scope="session")
def built(tmp_path_factory, kustomization):
    """What kustomize makes of it, with the GPU workers added."""
    folder = shutil.copytree(kustomization, tmp_path_factory.mktemp("deploy") / "kubernetes")
    plan = folder / "kustomization.yaml"
    plan.write_text(plan.read_text().replace("  - worker-cpu\n", "  - worker-cpu\n  - worker-gpu\n"))
    return manifests.build(folder)


@pytest.fixture(scope="session", params=["files", pytest.param("built", marks=pytest.mark.external)])
def objects(request, kustomization):
    return request.getfixturevalue("built") if request.param == "built" else manifests.read(kustomization)
