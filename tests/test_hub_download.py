"""Downloads, from a mock of the hub on loopback. Like some mirrors, it lacks a file, and cannot list a commit."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from ortserve.builder.download import download
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError

COMMIT = "a" * 40
NOT_MIRRORED = "extra.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_listing = self.path.startswith("/api/")
            status, headers = server.refuse(is_listing) or (
                200,
                {"ETag": f'"{hash(self.path)}"', "X-Repo-Commit": COMMIT},
            )
            described = [{"rfilename": name} for name in (*server.files, NOT_MIRRORED)]
            content = {"id": "org/m", "sha": COMMIT, "siblings": described}
            if "/tree/main" in self.path:
                content = [{"type": "file", "path": name, "size": 2, "oid": name} for name in server.files]
            elif "/tree/" in self.path or self.path.endswith(NOT_MIRRORED):
                status = 404
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            body = json.dumps(content if is_listing else server.contents.get(name, {})).encode()
            server.paths.append(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refuse = ["config.json", "model.safetensors"], lambda is_listing: None
        server.paths, server.contents = [], {"config.json": {"model_type": "bert", "architectures": ["BertModel"]}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint).list_repo_files)
        yield server
        server.shutdown()


def downloaded(**settings):
    folder = Path(download(Source(kind="hub", location="org/m", **settings).model_dump(), None, print)["folder"])
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_a_gated_model_whose_files_are_refused_says_what_to_do(hub):
    hub.refuse = lambda is_listing: not is_listing and (401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(SourceError, match="accept its terms on the hub, and set HF_TOKEN"):
        downloaded()


def test_a_busy_hub_is_asked_again_after_the_time_that_it_names(hub, monkeypatch):
    refusals, waits = [(429, {"RateLimit": '"api";r=0;t=70'})] * 2, []
    hub.refuse = lambda is_listing: refusals and refusals.pop()
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    assert downloaded() == hub.files
    assert len(waits) == 2
    assert min(waits) >= 70


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (["pytorch_model.bin"], ["optimizer.safetensors", "tf_model.h5"]),
        (["model.safetensors"], ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx"]),
        (["model.safetensors.index.json", "part-1.safetensors"], ["part-2.safetensors", "pytorch_model.bin"]),
        (["onnx/model.onnx", "onnx/model.onnx_data"], ["onnx/model_int8.onnx", "extras.safetensors"]),
    ],
)
def test_only_the_weights_that_will_be_loaded_are_downloaded(hub, needed, others, monkeypatch):
    monkeypatch.setattr("ortserve.builder.download._check_settings", lambda *arguments: None)  # it has no tokenizer
    hub.files = ["config.json", *needed, *others]
    hub.contents["config.json"] = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    hub.contents["model.safetensors.index.json"] = {"weight_map": {"w": "part-1.safetensors"}}
    assert downloaded() == ["config.json", *needed]


@pytest.mark.parametrize(
    ("config", "more_files", "cause"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "do_sample": True}, [], "do_sample"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, [], "its own Python code"),
        (
            {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]},
            ["language_model/attrs.json"],
            "language_model/",
        ),
        ({"model_type": "bert", "architectures": ["BertForTokenClassification"]}, [], "no tokenizer files"),
    ],
)
def test_a_model_that_its_settings_rule_out_is_refused_before_its_weights_are_asked_for(hub, config, more_files, cause):
    hub.files += more_files
    hub.contents["config.json"] = config
    with pytest.raises(SourceError, match=cause):
        downloaded()
    assert not [path for path in hub.paths if "safetensors" in path]


@pytest.mark.parametrize(("is_sentence_model", "limit"), [(False, 512), (True, 256)])
def test_a_max_length_over_the_stated_limit_is_refused_before_the_download(hub, is_sentence_model, limit):
    words = {word: number for number, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b"])}
    hub.contents = {
        "config.json": {"model_type": "bert", "architectures": ["BertForTokenClassification"]},
        "tokenizer.json": json.loads(transformers.BertTokenizer(vocab=words).backend_tokenizer.to_str()),
    }
    if is_sentence_model:
        hub.contents["modules.json"] = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        hub.contents["sentence_bert_config.json"] = {"max_seq_length": limit}
    hub.files = [*hub.contents, "model.safetensors"]
    with pytest.raises(ConfigError, match=f"at most {limit} tokens"):
        downloaded(max_length=limit + 1)
    assert not [path for path in hub.paths if "safetensors" in path]
    assert "model.safetensors" in downloaded(max_length=limit)
