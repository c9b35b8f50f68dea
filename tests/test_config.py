import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortserve.config.device import DeviceChoice
from ortserve.config.discovery import Selection
from ortserve.config.model import read_model_config
from ortserve.config.server import load_settings
from ortserve.errors import ConfigError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.memory import total_memory

LINES = [
    "source: org/Model",
    "task: embedding",
    "backend: vpu",
    "precision: fp16",
    "default: true",
    "revision: 0123456",
]


def read(folder, data):
    (folder / "model.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_model_config(folder / "model.yaml")


@given(
    lines=st.permutations(LINES),
    shouted=st.sets(st.sampled_from(LINES[1:])),
    ending=st.sampled_from(["\n", "\r\n", "  \n\n", " # note\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_order_case_line_ends_and_byte_order_marks_change_nothing(tmp_path_factory, lines, shouted, ending, encoding):
    text = "".join((line.upper() if line in shouted else line) + ending for line in lines)
    config = read(tmp_path_factory.mktemp("model"), text.encode(encoding))
    assert (config.source, config.task, config.revision) == ("org/Model", "embedding", "0123456")
    assert (config.implied_provider, config.backend, config.precision, config.default) == (
        "openvino",
        "NPU",
        "fp16",
        True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: a\nprecison: fp32", "unknown key 'precison'; the nearest valid one is 'precision'"),
        ("source: a\nbatching: {maxsize: 2}", "batching: unknown key 'maxsize'; the nearest valid one is 'max_size'"),
        ("source: a\nsource: b", "given twice"),
        ("task: tensor", "source: Field required"),
        ("source: a\nprovider: tpu", "provider: Input should be 'auto'"),
        ("source: a\nprovider: cpu\nbackend: GPU", "has no backend GPU"),
        ("source: a\ninputs: {x: {shape: [0]}}", "inputs.x.shape.0"),
        ("source: a\nformat: 2", "upgrade ortserve"),
        ("source: [a", "line 1"),
        ("", "source"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError) as error:
        read(tmp_path, text)
    assert str(error.value).startswith(str(tmp_path / "model.yaml"))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("written", "flags", "expected"),
    [
        ("", {}, [("auto", None, "fp32")]),
        ("backend: GPU", {}, [("openvino", "GPU", "fp16")]),
        ("provider: cuda", {}, [("cuda", None, "fp32")]),
        ("provider: cpu", {"backend": "npu"}, [("openvino", "NPU", "fp16")]),
        ("backend: GPU\nfallbacks: [{backend: CPU}]", {"provider": "cpu"}, [("cpu", None, "fp32")]),
        (
            "backend: GPU\nfallbacks: [{backend: CPU}, {provider: cpu}]",
            {"provider": "openvino"},
            [("openvino", "GPU", "fp16"), ("openvino", "CPU", "fp32")],
        ),
        ("backend: GPU\nprecision: fp16", {"precision": "FP32"}, [("openvino", "GPU", "fp32")]),
    ],
)
def test_flags_override_model_yaml(tmp_path, written, flags, expected):
    choices = read(tmp_path, f"source: a\n{written}").device_choices(DeviceChoice(**flags))
    assert [(each.implied_provider, each.backend, each.implied_precision) for each in choices] == expected


def test_a_flag_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("ORTSERVE_PROVIDER", "OpenVINO")
    monkeypatch.setenv("ORTSERVE_MODEL", "a, b")
    assert (load_settings().provider, load_settings().model) == ("openvino", ("a", "b"))
    assert load_settings(provider="cpu").provider == "cpu"
    monkeypatch.setenv("ORTSERVE_PORT", "eighty")
    with pytest.raises(ConfigError, match="ORTSERVE_PORT"):
        load_settings()


def test_the_port_that_kubernetes_sets_for_a_service_is_ignored(monkeypatch):
    monkeypatch.setenv("ORTSERVE_PORT", "tcp://10.0.0.7:80")
    assert load_settings().port == 8000


def test_names_come_from_the_folder_the_stem_or_the_hub_id(tmp_path):
    (tmp_path / "folder").mkdir()
    read(tmp_path / "folder", "source: a")
    (tmp_path / "file.v2.onnx").touch()
    assert [entry.name for entry in Selection([str(tmp_path), "org/hub-name"]).entries()] == [
        "file.v2",
        "folder",
        "hub-name",
    ]
    with pytest.raises(ConfigError, match="two models are named 'folder'"):
        Selection([str(tmp_path), "org/folder"]).entries()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ({}, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("group", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/system.slice/ortserve.service", "system.slice/memory.max"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_memory_follows_the_limit_of_a_container_or_a_unit(tmp_path, group, file):
    for name, text in {
        "proc/self/cgroup": group,
        "sys/fs/cgroup/memory.max": "max",
        f"sys/fs/cgroup/{file}": 123,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert total_memory(tmp_path) == 123


@pytest.mark.parametrize("description", ["config.json", "modules.json", "adapter_config.json"])
def test_a_key_can_be_added_to_a_saved_model_without_naming_its_source(tmp_path, description):
    (tmp_path / "model.yaml").write_text("pooling: mean")
    with pytest.raises(ConfigError, match="name the model's file, folder or hub id"):
        Selection([str(tmp_path)]).entries()
    (tmp_path / description).write_text("{}")
    (entry,) = Selection([str(tmp_path)]).entries()
    assert (entry.folder / entry.config.source, entry.config.pooling) == (tmp_path, "mean")
