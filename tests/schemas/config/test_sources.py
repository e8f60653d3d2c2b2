"""Folders and Triton model repositories as sources."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from inferlane_schemas.config.load import read_sources
from inferlane_schemas.config.pbtxt import model_class
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from tests.support.graphs import save
from tests.support.models import affine
from tests.support.service import cli


@pytest.fixture
def root(tmp_path):
    (tmp_path / "zoo").mkdir()
    return tmp_path / "zoo"


def make(root, layout):
    """Make empty files, and folders for the names that end in a slash."""
    for name in layout.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).touch()


def files(reading, root):
    return {name: model.path.relative_to(root).as_posix() for name, model in reading.config.models.items()}


def with_pbtxt(root, content, layout="net/1/model.onnx"):
    """Read a repository in which `net` has this config.pbtxt, and `other` has none."""
    make(root, f"{layout} other/1/model.onnx")
    (root / "net/config.pbtxt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sources([root])


def accelerator(name, device="gpu", **parameters):
    entries = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in parameters.items())
    entry = f'{device}_execution_accelerator: [{{ name: "{name}" {entries} }}]'
    return f"optimization {{ execution_accelerators {{ {entry} }} }}"


def sequences(*entries, rows=0):
    return f"max_batch_size: {rows} sequence_batching {{ {' '.join(entries)} }}"


def state(dims=(4,), initial=None, rest=""):
    rest += f" initial_state {{ data_type: TYPE_FP32 {initial} }}" if initial else ""
    return f'state {{ input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: {list(dims)} {rest} }}'


def control(kind, values="fp32_false_true: [0, 1]"):
    return f'control_input {{ name: "flag" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}'


def threads(count):
    return f'parameters {{ key: "intra_op_thread_count" value: {{ string_value: "{count}" }} }}'


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("a.onnx b.v2.ONNX .c.onnx d.onnx.tmp a.onnx.data docs/", {"a": "a.onnx", "b.v2": "b.v2.ONNX"}),
        ("a.onnx config.json", {"a": "a.onnx"}),
        ("model.onnx model_int8.onnx model.optimized.onnx", {"zoo": "model.onnx"}),
        ("model.ONNX", {"zoo": "model.ONNX"}),
        ("onnx/model.onnx onnx/model_O4.onnx 1_Pooling/config.json", {"zoo": "onnx/model.onnx"}),
        ("config.json model.onnx quantized.onnx", {"zoo": "model.onnx"}),
        ("config.json onnx/encoder.onnx", {"zoo": "onnx/encoder.onnx"}),
        (
            "a/model.onnx b/onnx/model.onnx c/best.onnx d.onnx e.tmp/model.onnx .git/model.onnx",
            {"a": "a/model.onnx", "b": "b/onnx/model.onnx", "c": "c/best.onnx", "d": "d.onnx"},
        ),
        ("a/best.onnx a/best.optimized.onnx", {"a": "a/best.onnx"}),
        ("1/model.onnx 2/model.onnx", {"zoo": "2/model.onnx"}),
        ("a/9/model.onnx a/10/model.onnx a/011/model.onnx a/v12/model.onnx", {"a": "a/10/model.onnx"}),
        ("a/1/model.onnx a/2/ a/3/model.onnx.tmp a/4/model.onnx/weights", {"a": "a/1/model.onnx"}),
        ("a/1/model.onnx/model.onnx", {"a": "a/1/model.onnx/model.onnx"}),
        ("7/config.pbtxt 7/1/model.onnx", {"7": "7/1/model.onnx"}),
    ],
)
def test_layouts(root, layout, expected):
    make(root, layout)
    reading = read_sources([root])
    assert (files(reading, root), reading.refused, reading.is_one_file) == (expected, {}, False)


def test_the_current_folder_has_its_own_name(root, monkeypatch):
    make(root, "onnx/model.onnx onnx/model_int8.onnx")
    monkeypatch.chdir(root)
    reading = read_sources([Path()])
    assert files(reading, root) == {"zoo": "onnx/model.onnx"}
    assert reading.notes == ['model "zoo": serving "onnx/model.onnx" and passing over "onnx/model_int8.onnx"']


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("notes.txt empty/", "no model in .*zoo; expected NAME.onnx"),
        ("model.onnx yolo.onnx", 'has model.onnx, as one model.* also "yolo.onnx"'),
        ("onnx/model.onnx yolo/1/model.onnx", 'also "yolo"'),
        ("1/model.onnx yolo.onnx", 'numbered version folders.* also "yolo.onnx"'),
        ("model.onnx onnx/model.onnx", '"model.onnx", "onnx/model.onnx", and any could be'),
        ("a/1/model.plan b/1/model.py", 'nothing is left.*"a".*"tensorrt".*"b".*"python"'),
    ],
)
def test_a_folder_that_cannot_be_served(root, layout, cause):
    make(root, layout)
    with pytest.raises(SetupError, match=cause):
        read_sources([root])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("net/encoder.onnx net/decoder.onnx", '"decoder.onnx", "encoder.onnx", and any could be'),
        ("net.onnx net/model.onnx", 'both be called "net"'),
        ("net/config.json net/model.safetensors", "no .onnx file"),
        ("net/config.pbtxt net/model.onnx", 'as in "1/model.onnx"'),
        ("net/001/model.onnx", "without leading zeros"),
        ("net/1/best.onnx", 'no version that holds "model.onnx"'),
        ("net/1/model.savedmodel/", '"tensorflow"'),
        ("net/config.pbtxt/ net/1/model.onnx", "not a readable file"),
    ],
)
def test_a_layout_refuses_one_model_alone(root, layout, cause):
    make(root, f"{layout} other.onnx")
    reading = read_sources([root])
    assert list(reading.config.models) == ["other"] and cause in reading.refused["net"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text_is_refused(root):
    make(root, os.fsdecode(b"caf\xe9.onnx other.onnx"))
    reading = read_sources([root])
    assert list(reading.config.models) == ["other"]
    assert b"not UTF-8" in msgspec.json.encode(reading.refused)


def test_files_and_folders_mix_but_share_no_name(root):
    make(root, "one/a.onnx two/b/1/model.onnx c.onnx a.onnx")
    assert list(read_sources([root / "one", root / "two", root / "c.onnx"]).config.models) == ["a", "b", "c"]
    with pytest.raises(SetupError, match='both be called "a"'):
        read_sources([root / "one", root / "a.onnx"])


def test_exactly_the_paths_that_matter_are_watched(root):
    make(root, "a/config.pbtxt a/configs/ a/1/model.onnx a/2/model.onnx a/3/model.onnx/ .git/ flat.onnx")
    make(root, "b/config.json b/onnx/model.onnx b/1_Pooling/ c/1/ d/1/model.onnx d/2/model.onnx new/")
    reading = read_sources([root])
    expected = ". a a/config.pbtxt a/2 a/3 a/3/model.onnx b b/onnx c c/1 d d/2 new"
    assert sorted(reading.watched) == sorted(root / name for name in expected.split())
    assert reading.versions == {"a": 2, "d": 2}


def test_each_step_of_a_rollout_changes_a_watched_path(root):
    make(root, "a/1/model.onnx")
    steps = [
        ("a/2/", {"a": 1}),
        ("a/2/model.onnx", {"a": 2}),
        ("b/", {"a": 2}),
        ("b/config.pbtxt", {"a": 2}),
        ("b/5/", {"a": 2}),
        ("b/5/model.onnx", {"a": 2, "b": 5}),
    ]
    reading = read_sources([root])
    for step, versions in steps:
        for path in reading.watched:
            os.utime(path, (0, 0))
        make(root, step)
        assert any(path.stat().st_mtime for path in reading.watched), step
        reading = read_sources([root])
        assert reading.versions == versions


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("", {}),
        ('name: "net" backend: "onnxruntime" platform: "onnxruntime_onnx" max_batch_size: 0', {}),
        ("max_batch_size: 16 dynamic_batching { preferred_batch_size: [4, 8] }", {"max_batch": 16}),
        (
            "max_batch_size: 16 dynamic_batching { max_queue_delay_microseconds: 100 }",
            {"max_batch": 16, "max_wait_ms": 0.1},
        ),
        (
            "max_batch_size: 16 "
            "dynamic_batching { preferred_batch_size: [4, 8] max_queue_delay_microseconds: 2000 }",
            {"max_batch": 8, "max_wait_ms": 2},
        ),
        ('input { name: "x" } dynamic_batching { max_queue_delay_microseconds: 100 }', {}),
        ("input { dims: [3] reshape { shape: [3] } } model_transaction_policy { decoupled: false }", {}),
        ("instance_group [{ kind: KIND_CPU }]", {}),
        ("instance_group [{ count: 3 }]", {"workers": 3}),
        ("instance_group [{ kind: KIND_CPU count: 2 }, { kind: KIND_GPU passive: true }]", {"workers": 2}),
        ("instance_group [{ kind: KIND_GPU }]", {"devices": ["cuda:0"]}),
        (
            "instance_group [{ kind: KIND_GPU count: 2 gpus: [1, 2] }]",
            {"devices": ["cuda:1", "cuda:2"], "workers": 2},
        ),
        (
            "instance_group [{ kind: KIND_GPU count: 1 gpus: 0 }, { kind: KIND_CPU count: 2 }]",
            {"devices": ["cuda:0", "cpu", "cpu"], "workers": 1},
        ),
        ("instance_group [{ gpus: [1] }]", {"devices": [["cuda:1", "cpu"]]}),
        (accelerator("openvino", "cpu"), {"devices": ["openvino:CPU"]}),
        (
            accelerator("tensorrt", precision_mode="FP16", max_workspace_size_bytes=64),
            {
                "devices": [["tensorrt:0", "cpu"]],
                "provider_options": {"tensorrt": {"trt_fp16_enable": True, "trt_max_workspace_size": "64"}},
            },
        ),
        (
            "instance_group { kind: KIND_GPU } " + accelerator("cuda", use_tf32=1),
            {"devices": ["cuda:0"], "provider_options": {"cuda": {"use_tf32": "1"}}},
        ),
        ("sequence_batching { }", {}),
        (sequences(state(), rows=8), {"max_batch": 8, "state": {"h": "hn"}}),
        (sequences(state([2, -1, 4], "dims: [2, 0, 4] zero_data: true")), {"state": {"h": "hn"}}),
        (sequences(control("READY", "int32_false_true: [5, 7]")), {"constants": {"flag": [7]}}),
        (sequences(control("READY"), rows=8), {"max_batch": 8, "constants": {"flag": [[1.0]]}}),
        (
            sequences("oldest { preferred_batch_size: [4] max_queue_delay_microseconds: 500 }", rows=8),
            {"max_batch": 4, "max_wait_ms": 0.5},
        ),
        (sequences("direct { max_queue_delay_microseconds: 500 }", rows=8), {"max_batch": 8}),
        (threads(3), {"threads": 3}),
        (threads(0), {}),
        (b"\xef\xbb\xbf# gr\xc3\xb6\xc3\x9fe\r\nmax_batch_size : 4\r\n", {"max_batch": 4}),
    ],
)
def test_settings_that_are_taken(root, text, table):
    assert with_pbtxt(root, text).config.models["net"] == ModelConfig(path=root / "net/1/model.onnx", **table)


@pytest.mark.parametrize(
    ("text", "file"),
    [
        ("version_policy { specific { versions: [1, 2, 7] } }", "net/2/model.onnx"),
        ("version_policy: { all: {} }", "net/3/model.onnx"),
        ('default_model_filename: "best.onnx"', "net/1/best.onnx"),
        ('default_model_filename: "parts"', "net/2/parts/model.onnx"),
    ],
)
def test_the_configuration_chooses_the_file(root, text, file):
    layout = "net/1/model.onnx net/1/best.onnx net/2/model.onnx net/2/parts/model.onnx net/3/model.onnx"
    reading = with_pbtxt(root, text, layout)
    assert (files(reading, root)["net"], reading.versions["net"]) == (file, int(file.split("/")[1]))


def test_ignored_settings_are_named_in_one_line(root):
    text = """
        name: "old" max_batch_size: 8 version_policy { latest { num_versions: 2 } }
        output [{ name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt" }]
        dynamic_batching { preferred_batch_size: [2, 4] priority_levels: 2 }
        instance_group [{ kind: KIND_GPU host_policy: "a" }]
        optimization { graph { level: 1 } } response_cache { enable: true } model_warmup [{ name: "w" }]
        parameters { key: "two\\nlines" value { string_value: "1" } }
    """
    (note,) = with_pbtxt(root, text).notes
    names = "version_policy output label_filename preferred_batch_size priority_levels host_policy GPUs"
    expected = ['"net"', '"old"', "optimization.graph", "response_cache", "model_warmup", *names.split()]
    assert [name for name in expected if name not in note] == []
    assert "max_batch_size" not in note and '"two\\nlines"' in note


def test_ignored_settings_of_sequences_are_named(root):
    tuning = "max_sequence_idle_microseconds: 5 oldest { max_candidate_sequences: 4 }"
    text = sequences(tuning, state(rest="use_same_buffer_for_input_output: true"), rows=8)
    (note,) = with_pbtxt(root, text + 'output { name: "hn" }').notes
    expected = ["max_sequence_idle_microseconds", "oldest.max_candidate_sequences", "use_same_buffer", '"hn"']
    assert [name for name in expected if name not in note] == []


def test_a_configuration_that_notepad_renamed_is_pointed_out(root):
    make(root, "net/1/model.onnx net/config.pbtxt.txt")
    assert "rename it to config.pbtxt" in read_sources([root]).notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('backend: "python"', 'backend "python"'),
        ('platform: "tensorrt_plan"', 'platform "tensorrt_plan"'),
        ('default_model_filename: "model.pt"', '"pytorch"'),
        ('platform: "ensemble" ensemble_scheduling { step [{ model_name: "other" }] }', "an ensemble"),
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
        ("sequence_batching { } dynamic_batching { }", "keep one"),
        ("sequence_batching { direct { } oldest { } }", "keep one"),
        (sequences(control("START")), 'CONTROL_SEQUENCE_START of control_input "flag"'),
        (sequences(control("END")), 'CONTROL_SEQUENCE_END of control_input "flag"'),
        (sequences(control("CORRID", "data_type: TYPE_UINT64")), "CONTROL_SEQUENCE_CORRID"),
        (sequences(control("READY", "int32_false_true: [1]")), "needs two values"),
        (sequences('control_input { name: "flag" }'), "exactly one control"),
        (sequences(state(initial='dims: [4] data_file: "h0"')), 'data_file "h0" of state "h"'),
        (sequences(state([-1]), rows=8), 'state "h" as [1] for dims [-1]'),
        (sequences(state([-1, 4], "dims: [3, 4] zero_data: true")), "as [3, 4]"),
        (sequences(state(), state()), "keep one"),
        (sequences('state { input_name: "h" }'), "output_name"),
        (sequences(state()) + 'input { name: "h" }', "also listed under input"),
        ('output [{ name: "y" dims: [1] reshape: { shape: [] } }]', 'reshape on output "y"'),
        ('input [{ name: "x" allow_ragged_batch: true }]', 'allow_ragged_batch on input "x"'),
        ('batch_input [{ kind: BATCH_ITEM_SHAPE target_name: "n" }]', "batch_input"),
        ("model_transaction_policy { decoupled: True }", "decoupled"),
        ('model_repository_agents { agents [{ name: "decrypt" }] }', "model_repository_agents"),
        (accelerator("tensorrt", precision_mode="INT8"), '"INT8"'),
        (accelerator("rocm"), '"rocm"'),
        ("version_policy { specific { versions: 4 } }", "among version_policy's [4]"),
        ("version_policy { all {} specific { versions: 1 } }", "keep one"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "KIND_CPU without gpus"),
        ("instance_group { count: 5000 }", "count gives workers = 5000"),
        (threads("many"), 'intra_op_thread_count is "many"'),
        ("\n\nmax_bach_size: 8", 'line 3: unknown field "max_bach_size"; did you mean "max_batch_size"?'),
        ("#\r\nmax_batch_size: ${SIZE}\r\n", "config.pbtxt, line 2:"),
        ("max_batch_size: -1", "line 1:"),
        ('input [\n{ name: "x"\n', "line 2:"),
        ("max_batch_size: 8".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_configuration_refuses_one_model_alone(root, text, cause):
    reading = with_pbtxt(root, text)
    assert list(reading.config.models) == ["other"] and cause in reading.refused["net"]
    assert root / "net/config.pbtxt" in reading.watched


def test_every_field_that_tritons_client_knows_is_parsed():
    from tritonclient.grpc.model_config_pb2 import ModelConfig as TritonModelConfig

    def compare(theirs, ours):
        for field in theirs.fields:
            mine = ours.fields_by_name[field.name]
            assert mine.is_repeated == field.is_repeated, field.full_name
            if field.message_type:
                compare(field.message_type, mine.message_type)
            elif field.enum_type:
                numbers = [{value.name: value.number for value in f.enum_type.values} for f in (field, mine)]
                assert numbers[0] == numbers[1]
            else:
                assert type(mine.default_value) is type(field.default_value), field.full_name

    compare(TritonModelConfig.DESCRIPTOR, model_class().DESCRIPTOR)


def test_a_configuration_file_names_folders_and_its_keys_win(root):
    with_pbtxt(root, f"max_batch_size: 8 {threads(2)}", "net/3/model.onnx hub/onnx/model.onnx")
    file = root / "service.toml"
    file.write_text(
        'models.a = { path = "net", threads = 1 }\nmodels.b.path = "hub"\n'
        'models.c = { path = "net", batch_sizes = [16] }\n'
    )
    reading = read_sources([file])
    assert reading.config.models == {
        "a": ModelConfig(path=root / "net/3/model.onnx", threads=1, max_batch=8),
        "b": ModelConfig(path=root / "hub/onnx/model.onnx"),
        "c": ModelConfig(path=root / "net/3/model.onnx", threads=2, batch_sizes=[16]),
    }
    assert reading.is_one_file and reading.versions == {"a": 3, "c": 3}
    expected = "service.toml net net/config.pbtxt net/3 hub hub/onnx"
    assert sorted(reading.watched) == sorted(root / name for name in expected.split())


@pytest.mark.parametrize(("path", "cause"), [(".", "not one model's folder"), ("net", 'backend "python"')])
def test_a_folder_that_is_refused_refuses_its_configuration_file(root, path, cause):
    with_pbtxt(root, 'backend: "python"')
    (root / "service.toml").write_text(f'models.a.path = "{path}"')
    with pytest.raises(SetupError, match=f'service.toml: model "a": .*{cause}'):
        read_sources([root / "service.toml"])


def test_protobuf_is_not_imported_without_a_config_pbtxt(root):
    make(root, "net/1/model.onnx")
    program = (
        "import pathlib, sys; from inferlane_schemas.config.load import read_sources; "
        "print(*read_sources([pathlib.Path(sys.argv[1])]).versions, 'google.protobuf' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, root], text=True) == "net False\n"


def test_check_loads_a_repository_and_warns_of_the_rest(root):
    make(root, "net/1/model.onnx net/2/ net/3/ script/1/model.py")
    save(affine(), root / "net/2")
    (root / "net/config.pbtxt").write_text("max_batch_size: 2 response_cache { enable: true }")
    done = cli("check", root, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["name"] == "net" and report["preferred_batch"] <= 2
    assert 'model "net": ignored in config.pbtxt: response_cache' in done.stderr
    assert 'model "script" is refused' in done.stderr
