"""The `zones` step, on known paths."""

import numpy as np
import pytest

from inferlane.steps import zones
from inferlane_worker.functions.arguments import pack_state
from tests.support.scenes import Stepper
from tests.support.service import fails

pytestmark = pytest.mark.filterwarnings("error")

YARD = {"yard": [[200, 200], [400, 200], [400, 400], [200, 400]]}
# For someone who walks down the picture, the picture's right is on the left.
GATE = {"gate": [[300, 200], [300, 400]]}
EVENT = ("event", "event_zone", "event_id", "event_direction")


def standing_at(x, y):
    return [x - 20, y - 100, x + 20, y]


class Watcher(Stepper):
    def __init__(self, **options):
        super().__init__(zones(**options))

    def see(self, places, **request):
        """The events of one frame, from the place of each id's feet."""
        self.outputs = self([standing_at(*place) for place in places.values()], list(places), **request)
        return list(zip(*(self.outputs[name].tolist() for name in EVENT), strict=True))

    def follow(self, *places):
        """The events of one walker, each as its frame, zone and direction."""
        return [(n, event[1], event[3]) for n, place in enumerate(places) for event in self.see({1: place})]


def test_a_walk_gives_its_events_in_the_frames_where_they_happen():
    watcher = Watcher(polygons=YARD, lines=GATE)
    assert watcher.see({7: (150, 300), 8: (390, 300), -1: (250, 250)}) == [("enter", "yard", 8, "in")]
    assert watcher.see({7: (250, 300), 8: (390, 300)}) == [("enter", "yard", 7, "in")]
    assert (watcher.outputs["zone"].tolist(), watcher.outputs["count"].tolist()) == (["yard"], [2])
    assert watcher.see({8: (290, 300), 7: (350, 300)}) == [
        ("cross", "gate", 8, "to_right"),
        ("cross", "gate", 7, "to_left"),
    ]
    assert watcher.see({7: (450, 300)}) == [("leave", "yard", 7, "out")]
    assert watcher.outputs["count"].tolist() == [1]


@pytest.mark.parametrize(("margin", "is_quiet"), [({}, True), ({"margin": 0}, False)])
def test_jitter_and_misses_on_each_edge_add_no_events(margin, is_quiet):
    rng, watcher, directions = np.random.default_rng(0), Watcher(polygons=YARD, lines=GATE, **margin), []
    # The walker waits for two seconds on the yard's side, on the line, and on the yard's bottom.
    times = [0, 1, 3, 4, 6, 7, 9, 10]
    xs, ys = [100, 200, 200, 300, 300, 350, 350, 350], [300, 300, 300, 300, 300, 400, 400, 500]
    for time in np.flatnonzero(rng.random(300) > 0.2) / 30:
        box = standing_at(np.interp(time, times, xs), np.interp(time, times, ys))
        box += rng.normal(0, 0.03, 4) * [40, 100, 40, 100]
        directions += watcher([box], [1], time=time)["event_direction"].tolist()
    assert (directions == ["in", "to_left", "out"]) == is_quiet


def test_a_track_that_vanishes_inside_leaves_once_after_lost_s():
    watcher = Watcher(polygons=YARD)
    watcher.see({1: (300, 300), 2: (0, 0)}, time=0)
    assert watcher.see({}, time=1) == watcher.see({1: (300, 300)}, time=1.9) == []
    assert watcher.see({1: (np.nan, 0)}, time=3.8) == [] and watcher.outputs["count"].tolist() == [1]
    assert watcher.see({}, time=4) == [("leave", "yard", 1, "lost")]
    assert watcher.outputs["count"].tolist() == [0] and watcher.see({}, time=9) == []


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([(250, 450), (350, 450)], []),
        ([(250, 300), (250, 150), (350, 150), (350, 300), (250, 300)], [(4, "gate", "to_right")]),
        ([(250, 100), (350, 500)], [(1, "gate", "to_left")]),
        ([(290, 500), (390, 300)], []),
        ([(250, 300), (300, 300), (350, 300)], [(2, "gate", "to_left")]),
        ([(250, 300), (302, 300), (250, 300)], []),
        ([(250, 390), (302, 390), (350, 500)], [(2, "gate", "to_left")]),
    ],
)
def test_a_crossing_counts_only_between_the_ends_of_the_line(places, expected):
    assert Watcher(lines=GATE).follow(*places) == expected


def test_the_notch_of_a_polygon_is_outside_and_a_narrow_one_can_be_entered():
    cup = [[0, 0], [100, 0], [100, 200], [200, 200], [200, 0], [300, 0], [300, 300], [0, 300], [0, 0]]
    watcher = Watcher(polygons={"cup": cup, "strip": [[0, 500], [300, 500], [300, 510], [0, 510]]})
    events = watcher.follow((150, 100), (50, 200), (150, 100), (150, 505), (150, 515), (150, 540))
    assert events == [(1, "cup", "in"), (2, "cup", "out"), (3, "strip", "in"), (5, "strip", "out")]


@pytest.mark.parametrize(("point", "frame"), [("bottom", 0), ("center", 1), ("top", 2)])
def test_the_chosen_point_of_the_box_counts(point, frame):
    events = Watcher(polygons=YARD, point=point).follow((300, 225), (300, 275), (300, 325))
    assert events == [(frame, "yard", "in")]


def test_new_options_keep_the_visits_and_a_moved_line_is_not_crossed():
    watcher = Watcher(polygons=YARD, lines=GATE)
    assert len(watcher.follow((250, 300), (320, 300))) == 2
    road = {"road": [[0, 0], [50, 0], [0, 50]]}
    watcher.step = zones(polygons=road | YARD, lines={"gate": [[380, 200], [380, 400]]})
    assert watcher.follow((320, 300)) == [] and watcher.outputs["count"].tolist() == [0, 1]


def test_a_step_that_runs_again_gives_the_same():
    first, again = Watcher(polygons=YARD, lines=GATE), Watcher(polygons=YARD, lines=GATE)
    for x in range(150, 500, 100):
        again.state = first.state
        assert first.see({1: (x, 300)}) == again.see({1: (x, 300)})
        assert pack_state(first.state) == pack_state(again.state)


def test_past_the_limit_the_tracks_unseen_for_longest_leave():
    watcher = Watcher(polygons=YARD)
    for start in (0, 500, 1000):
        events = watcher.see(dict.fromkeys(range(start, start + 500), (300, 300)))
    assert [event[2] for event in events if event[3] == "lost"] == list(range(500))
    assert watcher.outputs["count"].tolist() == [1000]


@pytest.mark.parametrize(
    ("count", "ids", "message"),
    [
        (2, [1], r'"id": expected numbers \[2\]'),
        (2, [4, 4], "4 is on several"),
        (501, range(501), "up to 500"),
    ],
)
def test_wrong_inputs_are_refused(count, ids, message):
    with fails("invalid_input", message):
        Watcher(polygons=YARD)([standing_at(0, 0)] * count, ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must name 1 to 64 zones"),
        ({"polygons": YARD["yard"]}, "polygons must be a table"),
        ({"polygons": GATE}, "polygons.gate must be a list of 3 to 256 points"),
        ({"polygons": {"a": [[0, 0], [1, 1], [2, 2]]}}, "with an area"),
        ({"polygons": {"a": [[0, 0], [1, 0], [2, 0]]}}, "with an area"),
        ({"lines": {"a": [[1, 1], [1, 1]]}}, "two different points"),
        ({"lines": {"a": [[1, 1], [1, "2"]]}}, "lines.a's coordinate must be a number"),
        ({"polygons": YARD, "lines": {"yard": GATE["gate"]}}, "both a polygon and a line"),
        ({"lines": GATE, "point": "feet"}, "option point"),
        ({"lines": GATE, "margin": -1}, "option margin"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        zones(**options)


def test_zones_cover_the_same_part_of_the_picture_at_a_new_size():
    watcher = Watcher(polygons=YARD, lines=GATE)
    assert watcher.see({1: (350, 300)}, frame_size=(1280, 720)) == [("enter", "yard", 1, "in")]
    assert watcher.see({1: (175, 200)}, frame_size=(640, 480)) == []
    assert watcher.see({1: (125, 200)}, frame_size=(640, 480)) == [("cross", "gate", 1, "to_right")]


def test_zones_that_are_drawn_for_a_size_fit_a_stream_that_starts_at_another():
    watcher = Watcher(polygons=YARD, frame_size=[1280, 720])
    assert watcher.see({1: (150, 150), 2: (300, 300)}, frame_size=(640, 360)) == [("enter", "yard", 1, "in")]
    with pytest.raises(ValueError, match="frame_size must be a width and a height"):
        zones(polygons=YARD, frame_size="720p")


def test_giving_or_removing_a_frame_size_makes_nobody_cross():
    watcher, events = Watcher(lines=GATE), []
    for options in ({}, {"frame_size": [1280, 720]}, {}):
        watcher.step = zones(lines=GATE, **options)
        events += watcher.see({1: (200, 190)}, frame_size=(640, 360))
    assert not events
    watcher.see({1: (200, 300)}, frame_size=(640, 360))
    assert watcher.see({1: (350, 300)}, frame_size=(640, 360)) == [("cross", "gate", 1, "to_left")]
