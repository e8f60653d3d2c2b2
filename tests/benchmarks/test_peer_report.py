import pytest

from benchmarks.peers import report
from benchmarks.peers.measures import take_turns
from benchmarks.peers.rows import BEST_PEER, ROWS
from benchmarks.peers.stage import choose

ROW = {row.name: row for row in ROWS}


def figures(run=1, **values):
    return {
        side: {"values": turns, "settings": f"{side}'s own", "run": run} for side, turns in values.items()
    }


def verdicts(name, found):
    return [report.verdict(ROW[name], found, target) for target in ROW[name].targets]


def test_ratios_pair_the_turns_with_the_peer_whose_median_is_best():
    found = figures(inferlane=[100, 300, 240], mosec=[50, 100, 40], triton=[45, 45, 500])
    assert report.ratio(ROW["mlp"], found, BEST_PEER) == report.Ratio("mosec", 3, (2, 6))
    assert report.ratio(ROW["mlp-lone"], found, BEST_PEER).against == "triton"


def test_figures_from_separate_runs_are_not_passed_off_as_turns():
    results = {"mlp": figures(inferlane=[300]) | figures(run=2, mosec=[50, 100, 200])}
    assert "3.00 (separate runs) of mosec" in report.table([ROW["mlp"]], results, with_targets=False)


@pytest.mark.parametrize(
    ("name", "ours", "expected"),
    [
        ("mlp", 300, ["yes"]),
        ("mlp", 299, ["**no**"]),
        ("mlp-lone", 140, ["yes"]),
        ("mlp-lone", 141, ["**no**"]),
        ("start", 150, ["**no**"]),
        ("memory", 100, ["yes"]),
        ("resnet", 105, ["**no**", "yes"]),
        ("overload", 100, ["yes", "**no**"]),
        ("mlp-256", 85, ["yes"]),
        ("mlp-clients", 1, [""]),
    ],
)
def test_targets(name, ours, expected):
    others = figures(mosec=[100], triton=[100], litserve=[100], bare=[120], capacity=[110])
    assert verdicts(name, figures(inferlane=[ours]) | others) == expected


def test_a_missing_side_shows_in_the_verdict():
    found = figures(inferlane=[9], litserve=[1])
    assert verdicts("resnet", found) == ["not measured", "yes, of the peers measured"]


def test_writing_replaces_only_the_marked_section(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    results = {"resnet": figures(inferlane=[48], mosec=[40], triton=[30], litserve=[20], bare=[50])}
    report.write([ROW["resnet"]], results, page, tmp_path / "plot.png")
    lines = page.read_text().splitlines()
    assert lines[:2] + lines[-2:] == ["before", report.BEGIN, report.END, "after"] and "stale" not in lines
    assert lines[5:7] == [
        "| ResNet-18, requests/s | 48.0 | 40.0 | 30.0 | 20.0 | 50.0 | 0.96 (0.96 to 0.96) of bare |",
        "|  |  |  |  |  |  | 1.20 (1.20 to 1.20) of mosec |",
    ]
    printed = report.table([ROW["resnet"]], results, with_targets=True).splitlines()
    assert printed[2:] == [f"{lines[5]} at least 0.92 | yes |", f"{lines[6]} at least 1 | yes |"]
    with pytest.raises(ValueError, match="needs"):
        report.replace_section("a page with no markers", "table")


def test_curves_go_to_the_plot_and_not_to_the_table(tmp_path):
    pytest.importorskip("matplotlib")
    page, plot = tmp_path / "page.md", tmp_path / "plot.png"
    page.write_text(report.BEGIN + report.END)
    results = {"cnn-curve": figures(mosec=[[100, 1, 2], [200, 3, float("inf")]])}
    report.write([ROW["cnn-curve"]], results, page, plot)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "(plot.png)" in page.read_text() and "Small CNN" not in page.read_text()


def test_each_turn_starts_with_another_side():
    clock = iter(range(6))
    assert take_turns(dict.fromkeys("abc", clock.__next__), 2) == {"a": [0, 5], "b": [1, 3], "c": [2, 4]}


def test_the_search_gives_close_settings_a_second_trial_and_drops_the_rest():
    trials = {"lucky": [100, 90], "disturbed": [80, 120], "slow": [30, 999]}
    assert choose(list(trials), lambda name: trials[name].pop(0)) == "disturbed"
    assert trials["slow"] == [999]
