"""The README and the tutorial work as written, and every link between pages leads somewhere."""

import re
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from inferlane_cli.commands.demo import MODEL
from tests.docs.reader import follow
from tests.support import real_models
from tests.support.graphs import bare
from tests.support.paths import ROOT
from tests.support.programs import program

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


def test_the_readme_works_as_written(tmp_path):
    (tmp_path / "cli").symlink_to(ROOT / "cli")
    printed = follow(ROOT / "README.md", tmp_path)

    digits = bare(MODEL)({"x": np.load(MODEL.with_name("sample.npy"))})["probabilities"].argmax(axis=1)
    assert printed["code"].splitlines() == [str(digits), *(f"{seq} {d}" for seq, d in enumerate(digits))]
    for command in ("send", "consume"):
        assert re.findall(r"\d: (\d) \(", printed[command]) == list(map(str, digits))
    assert "digits" in printed["status"]


@pytest.mark.external
@pytest.mark.timeout(900)
def test_the_tutorial_works_as_written(tmp_path):
    program("curl")
    shutil.copytree(ROOT / "examples" / "resnet", tmp_path / "examples" / "resnet")
    (tmp_path / "photos").mkdir()
    for name in ("chelsea", "coffee"):
        Image.open(real_models.photo(f"{name}.png")).convert("RGB").save(tmp_path / "photos" / f"{name}.jpg")
    printed = follow(ROOT / "docs" / "tutorial.md", tmp_path, HF_HUB_CACHE=str(real_models.HUB_CACHE))

    cat, coffee = printed["send"].splitlines()
    assert re.search("cat|tabby", cat) and "espresso" in coffee
    # In ImageNet, classes 281 to 285 are house cats and 967 is espresso.
    assert re.fullmatch(r"chelsea.jpg 28[1-5]\ncoffee.jpg 967\n", printed["code"])
    assert 'inferlane_requests_total{model="resnet",outcome="ok"} 4.0' in printed["curl"].splitlines()
    for series in re.findall(r"`(inferlane_\w+)`", (ROOT / "docs" / "tutorial.md").read_text()):
        assert f"# TYPE {series} " in printed["curl"]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    tokens = parse(page)
    titles = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def broken_links(page):
    parts = [part for token in parse(page) for part in token.children or ()]
    for link in filter(None, (part.attrs.get("href") or part.attrs.get("src") for part in parts)):
        address = urlsplit(link)
        target = page.parent / address.path if address.path else page
        if address.scheme:
            continue
        if not target.exists() or (address.fragment and address.fragment not in anchors(target)):
            yield link


def test_every_link_leads_to_a_file_and_a_heading():
    assert {page.relative_to(ROOT): links for page in PAGES if (links := list(broken_links(page)))} == {}


def test_a_missing_file_or_heading_counts_as_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`: here\n[a](#a-title-here) [b](#other) [c](gone.md) [d](page.md)")
    assert list(broken_links(page)) == ["#other", "gone.md"]


def test_every_file_and_folder_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    files = [f"/{path.relative_to(ROOT)}" for path in ROOT.glob("[a-z]*/**/*.py")]
    assert len(named) > 50
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []
