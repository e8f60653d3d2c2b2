"""The `track` step, on generated scenes and on single cases."""

import subprocess
import sys

import numpy as np
import pytest

from inferlane.steps import track
from inferlane_schemas.errors import SetupError
from inferlane_worker.functions.arguments import pack_state
from tests.support.scenes import Shot, Stepper, greedy, measure, scene, tracked
from tests.support.service import fails

pytestmark = pytest.mark.filterwarnings("error")


def walker(x, y=100):
    return [x, y, x + 40, y + 100]


class Camera(Stepper):
    def __init__(self, **options):
        super().__init__(track(**options))

    def see(self, *boxes, score=0.9, index=0, **request):
        score, index, row = (np.broadcast_to(each, len(boxes)) for each in (score, index, 0))
        return self(boxes, score, index, row, **request)["id"].tolist()


@pytest.mark.parametrize(("fps", "count", "least_whole"), [(30, 2, 0.9), (5, 12, 0.88)])
def test_identities_last_on_scenes_that_defeat_greedy_matching(fps, count, least_whole):
    scenes = [scene(seed, fps) for seed in range(count)]
    idf1, whole = measure(scenes, tracked)
    assert idf1 >= 0.95 and whole >= least_whole
    assert measure(scenes[:2], greedy)[0] < 0.9


def test_the_measures_count_swaps_splits_and_boxes_without_ids():
    shots = [Shot(0, 0, None, None, None, np.array([0, 1]))] * 4
    assert measure([shots], lambda _: [[1, 2]] * 4) == (1, 1)
    assert measure([shots], lambda _: [[1, 2], [1, 2], [2, 1], [2, 1]]) == (0.5, 0)
    assert measure([shots], lambda _: [[1, 2], [1, 2], [1, 2], [1, 3]]) == (7 / 8, 0.5)
    assert measure([shots], lambda _: [[1, -1]] * 4) == (8 / 12, 0.5)


def test_ids_come_with_the_second_sighting_and_follow_the_order_of_the_boxes():
    camera = Camera()
    assert camera.see(walker(0), walker(500)) == [-1, -1]
    assert camera.see(walker(5), walker(505), walker(900)) == [1, 2, -1]
    assert camera.see(walker(510), walker(10), score=[0.6, 0.9]) == [2, 1]
    camera.see()
    assert camera.see(walker(900)) == [-1]


def test_a_low_score_continues_a_track_but_starts_none_and_yields_to_a_high_one():
    camera = Camera(confirm=1)
    assert camera.see(walker(0), walker(500), score=[0.9, 0.3]) == [1, -1]
    assert camera.see(walker(0), walker(500), score=0.3) == [1, -1]
    assert camera.see(walker(0), score=0.05) == [-1]
    assert camera.see(walker(0), walker(8), score=[0.3, 0.9]) == [-1, 1]


def test_runners_whose_boxes_never_overlap_pass_each_other_through_irregular_gaps():
    camera = Camera()
    times = [0, 0.2, 0.4, 1.0, 1.2, 2.0, 2.2]
    ids = [camera.see(walker(250 * t), walker(800 - 250 * t, 105), time=t) for t in times]
    assert ids[1:] == [[1, 2]] * 6


def test_a_runner_that_stops_dead_keeps_its_id():
    camera = Camera(confirm=1)
    assert [camera.see(walker(50 * min(n, 8)), time=n / 5) for n in range(14)] == [[1]] * 14


@pytest.mark.parametrize(("gap_s", "expected"), [(1.9, 1), (2.1, 2), (1e18, 2), (0, 1), (-1e9, 1)])
def test_a_track_is_kept_for_lost_s_and_through_a_jump_back(gap_s, expected):
    camera = Camera(confirm=1)
    for time in (-0.4, -0.2, 0):
        camera.see(walker(0), time=time)
    assert camera.see(walker(0), time=gap_s) == [expected]


@pytest.mark.parametrize(("frames", "expected"), [(9, 1), (11, 2)])
def test_without_a_later_timestamp_each_seq_is_one_frame_period(frames, expected):
    assumed, measured = Camera(confirm=1, fps=5), Camera(confirm=1, fps=100)
    for time in (0, 0.2):
        assumed.see(walker(0))
        measured.see(walker(0), time=time)
    assert assumed.see(walker(0), seq=1 + frames) == [expected]
    assert measured.see(walker(0), seq=1 + frames, time=0.2) == [expected]


def test_no_id_is_used_again_after_the_state_is_reset():
    camera = Camera(confirm=1)
    before = camera.see(*(walker(100 * n) for n in range(500)))
    camera.state = None
    assert camera.see(walker(0))[0] > max(before) == 500


@pytest.mark.parametrize(("alike", "expected"), [([], [2]), ([[2, 7]], [1]), ([[2, 5], [7, 8]], [2])])
def test_classes_are_kept_apart_unless_they_are_alike(alike, expected):
    camera = Camera(confirm=1, alike=alike)
    camera.see(walker(0), index=2)
    assert camera.see(walker(0), index=7.0) == expected


def test_a_step_that_runs_again_gives_the_same_and_leaves_its_state_alone():
    first, again = Camera(), Camera()
    for shot in scene(0, 5)[:30]:
        inputs = shot.boxes, shot.score, shot.index, 0 * shot.index
        again.state = first.state
        assert first(*inputs, time=shot.time)["id"].tolist() == again(*inputs, time=shot.time)["id"].tolist()
        assert pack_state(first.state) == pack_state(again.state)


def test_unusable_boxes_get_no_id_and_disturb_no_other():
    bad = [[np.nan] * 4, [0, 0, np.inf, 9], [5, 5, 5, 50], [50, 50, 0, 0], [-1e308, 0, 1e308, 9], walker(300)]
    extreme = [[0, 0, 1e-6, 1e-6], [-1e9, -1e9, 1e9, 1e9]]
    camera = Camera(confirm=1)
    for _ in range(3):
        assert camera.see(*bad, walker(0), *extreme, score=[1] * 5 + [np.nan, 1, 1, 1]) == [-1] * 6 + [
            1,
            2,
            3,
        ]
        assert camera.see() == []


def test_of_thousands_of_boxes_the_best_are_followed_in_a_bounded_state():
    camera, score = Camera(confirm=1), np.linspace(0.5, 1, 5000)
    for frame in range(4):
        ids = camera.see(*(walker(100 * n, 5000 * frame) for n in range(5000)), score=score)
        assert set(ids[:4500]) == {-1} and sorted(ids[4500:]) == list(
            range(500 * frame + 1, 500 * frame + 501)
        )
    assert camera.state["id"].tolist() == list(range(1001, 2001)) and len(pack_state(camera.state)) < 400_000


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"boxes": np.ones((1, 2, 4))}, r'"boxes": expected numbers \[K,4\].*float64 ?\[1,2,4\]'),
        ({"boxes": np.ones((2, 6))}, '"boxes"'),
        ({"boxes": np.full((2, 4), "a", object)}, '"boxes".*string'),
        ({"score": [1]}, r'"score": expected numbers \[2\]'),
        ({"index": [0, np.nan]}, '"index": expected whole numbers, got nan'),
        ({"row": [0, 1]}, "one frame in each request, but a box is from row 1"),
    ],
)
def test_wrong_inputs_are_refused_by_name(inputs, message):
    good = {"boxes": [walker(0), walker(99)], "score": [1, 1], "index": [0, 0], "row": [0, 0]}
    with fails("invalid_input", message):
        Camera()(*(good | inputs).values())


@pytest.mark.parametrize(
    "options",
    [
        {"high_score": 50},
        {"low_score": 0.6},
        {"confirm": 1.5},
        {"lost_s": "2"},
        {"fps": float("nan")},
        {"alike": [2, 7]},
        {"alike": [["car"]]},
        {"alike": [[2, 7], [7]]},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"option {next(iter(options))}"):
        track(**options)


def test_without_scipy_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(SetupError, match=r"inferlane\[track\]"):
        track()


def test_the_client_loads_no_step_and_the_steps_alone_load_no_scipy():
    code = (
        "import sys, inferlane; assert 'inferlane.steps' not in sys.modules;"
        "import inferlane.steps; assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
