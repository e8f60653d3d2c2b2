import pytest

from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.service import cli

WORKFLOWS = ROOT / ".github" / "workflows"


@pytest.mark.external
def test_actionlint_accepts_the_workflows():
    files = sorted(WORKFLOWS.iterdir())
    done = cli(*files, command=[program("actionlint")])
    assert files and done.returncode == 0, done.stdout + done.stderr
