"""What is refused before anything is served."""

import pytest

from inferlane_schemas.errors import SetupError
from inferlane_schemas.pipelines.graph import Ref, compile_graphs
from inferlane_schemas.pipelines.wiring import wire
from inferlane_schemas.wire.model_info import Port
from tests.support.pipeline_rig import config_of, functions_of, model_info, pipeline, step

FLOATS = Port("x", "float32", ("N", 3))
MODELS = {
    "three": model_info("three", [FLOATS], [Port("y", "float32", ("N", 3))]),
    "four": model_info("four", [Port("x", "float32", ("N", 4))], [Port("y", "int64", ("N", 3))]),
}
FAN = step("count_up", fan_out=True)
LISTS = pipeline({"fan": FAN})


def wired(p, **others):
    graphs = compile_graphs(config_of({"p": p, **others}, {name: {} for name in MODELS}))
    infos = MODELS | {name: function.info() for name, function in functions_of(graphs).items()}
    wirings = {}
    for name, graph in graphs.items():
        wirings[name] = wire(graph, infos)
        infos[name] = wirings[name].info
    return graphs["p"], wirings["p"]


def model(name, *inputs):
    return {"model": name, "inputs": list(inputs)}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"n": step("add", "x")}, 'node "n" input "b": nothing is mapped'),
        ({"n": step("same") | {"inputs": {"x": "x", "0": "x"}}}, 'node "n" input "x": it is mapped twice'),
        ({"n": step("same") | {"inputs": {"z": "x"}}}, 'node "n" input "z": there is no such input'),
        (
            {"one": step("same"), "n": step("same", "onee")},
            'node "n" input "0": no input.*did you mean "one"',
        ),
        ({"a": step("same"), "n": step("same", "a.z")}, 'node "n" input "x": node "a" has no output "z"'),
        ({"a": step("both", "x", "x", outputs="ab"), "n": step("same", "a")}, "has 2 outputs, so name one"),
        ({"a": step("same", "n"), "n": step("same", "a")}, 'cycle: "a" -> "n" -> "a"'),
        ({"x": step("same")}, '"x" is used twice'),
        ({"n": step("same", outputs="yy")}, 'node "n" output "y": it is listed twice'),
        ({"a/b": step("same")}, "cannot be empty or hold"),
        ({"n": model("tree", "x")}, 'node "n": no model is called "tree"; did you mean "three"'),
        ({"n": {"pipeline": "p"}}, "use each other in a cycle"),
        ({"n": step("ask", calls=["p"])}, "use each other in a cycle"),
        (
            {"a": model("three", "x"), "n": model("four", "a")},
            r'"n" input "x": expected float32 \[N,4\], but a.y',
        ),
        (
            {"a": model("four", "x"), "n": model("three", "a")},
            '"n" input "x": expected float32.*a.y is int64',
        ),
        ({"a": FAN, "b": FAN, "n": step("add", "a", "b")}, 'node "n" input "1":.*cannot line up'),
        ({"a": FAN, "n": step("count_up", "a", fan_out=True)}, 'output "y": n.y lies within 2 fan-outs'),
        ({"n": step("flatten", gather=True)}, 'node "n": it gathers, but none'),
        ({"a": {"pipeline": "lists"}, "n": model("three", "a")}, "a.y is a list, which only a function"),
        ({"n": {"pipeline": "windowed"}}, "has windows, so only a stream can feed it"),
        ({"n": step("sam")}, '"p/n".*no such function; did you mean "same"'),
        ({"n": step("same") | {"function": "nowhere:f"}}, "there is no nowhere.py in"),
        ({"n": step("Counter", options={"begin": 1})}, "setting it up raised TypeError"),
        ({"n": step("same", options={"begin": 1})}, "check its options"),
        ({"n": step("same", catch=True)}, "needs a parameter `error`"),
        ({"n": step("same", calls=["three"])}, "needs a parameter `call`"),
    ],
)
def test_a_wrong_graph_is_refused(nodes, message):
    windowed = pipeline({"n": step("same")}, windows={"x": {"size": 2}})
    with pytest.raises(SetupError, match=message):
        wired(pipeline(nodes), lists=LISTS, windowed=windowed)


def test_a_window_needs_an_input_and_a_pipeline_a_name_of_its_own():
    with pytest.raises(SetupError, match='windows names "z", which is no input'):
        wired(pipeline({"n": step("same")}, windows={"z": {"size": 2}}))
    with pytest.raises(SetupError, match='"three" names both a model and a pipeline'):
        wired(LISTS, three=LISTS)


def test_ports_map_by_name_by_position_or_in_the_order_of_the_inputs():
    nodes = {
        "first": step("both", outputs="ab"),
        "second": step("add", "first.1", "first.a"),
        "third": step("add") | {"inputs": {"b": "second", "a": "v"}},
    }
    _, wiring = wired(pipeline(nodes, inputs="uv"))
    assert wiring.inputs == {
        "first": {"a": Ref("", "u"), "b": Ref("", "v")},
        "second": {"a": Ref("first", "b"), "b": Ref("first", "a")},
        "third": {"a": Ref("", "v"), "b": Ref("second", "y")},
    }


def test_a_node_that_reaches_no_output_is_left_out_with_a_note():
    graph, wiring = wired(pipeline({"idle": step("missing"), "n": model("three", "x")}))
    assert list(graph.nodes) == ["n"] and wiring.info.inputs == (FLOATS,)
    assert graph.notes() == ['pipeline "p": node "idle" reaches no output, and is left out']


def test_pipelines_nest_four_deep_with_scoped_names(start):
    inner = {
        "q": pipeline({"b": {"pipeline": "r"}}),
        "r": pipeline({"c": {"pipeline": "s"}}),
        "s": pipeline({"d": step("scale")}),
    }
    outer = pipeline({"a": {"pipeline": "q"}})
    sender = start(outer, inner).through(4)
    assert sender.got() == [8] and sender.results[0].timings.keys() == {"a", "a/b", "a/b/c", "a/b/c/d"}
    with pytest.raises(SetupError, match="nested 5 deep; the limit is 4"):
        wired(outer, top=pipeline({"n": {"pipeline": "p"}}), **inner)
