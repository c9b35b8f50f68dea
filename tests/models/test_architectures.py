"""Serves a tiny random model of each architecture, and compares its predictions with the reference library's.

An architecture is either right or refused. docs/models.md lists the refused ones, and whose attention is fused.
"""

import io
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer, SparseEncoder

import ortserve
from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.runtime.providers import PROVIDERS
from ortserve.runtime.providers.base import FastPath
from ortserve.tuning.opening import open_engine
from ortserve.tuning.verification import verify
from tests.support import tiny
from tests.support.devices import FLASH_QUERIES, GPU_PROVIDERS, is_present
from tests.support.pictures import picture, saved
from tests.support.references import answer_in_pytorch, as_ours, entities_by_transformers
from tests.support.zoo import ROOT

pytestmark = pytest.mark.usefixtures("own_cache")

MANUAL = (ROOT / "docs/models.md").read_text()
ARCHITECTURES = {
    "text-classification": "albert bart bert big_bird bloom camembert convbert ctrl deberta-v2 distilbert electra "
    "falcon fnet gemma2 gpt2 gpt_neo gpt_neox llama longformer mistral modernbert opt phi qwen2 roberta xlnet",
    "token-classification": "data2vec-text deberta ernie layoutlm megatron-bert mobilebert phi3 qwen3 rembert "
    "xlm-roberta",
    "question-answering": "gptj mpnet roberta-prelayernorm roformer squeezebert xlm-roberta-xl",
    "fill-mask": "bert distilbert esm modernbert nystromformer roberta",
    "embedding": "gemma gemma3_text gte mt5 nomic_bert olmo stablelm starcoder2 t5",
    "sparse-embedding": "distilbert electra",
    "image-classification": "beit bit convnext convnextv2 cvt data2vec-vision deit dinov2 focalnet mobilenet_v1 "
    "mobilenet_v2 poolformer regnet resnet segformer swin vit",
}
REFUSED = {"longformer": "data-dependent control flow", "xlnet": "export failed"}
CASES = [(task, name) for task, names in ARCHITECTURES.items() for name in names.split()]

CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
    "sparse-embedding": "AutoModelForMaskedLM",
    "embedding": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
}
LIMIT = 300  # tokens; more than a window's overlap in question answering
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["input_embedding_size", "output_embedding_size", "pooler_hidden_size", "true_hidden_size"], 32),
    **dict.fromkeys(
        ["intermediate_size", "d_ff", "d_inner", "dff", "ffn_dim", "hidden_dim", "intra_bottleneck_size"], 32
    ),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head"], 16),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], LIMIT + 2),
    "vocab_size": len(tiny.VOCABULARY),
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "mask_token_id": 4,
    "initializer_range": 0.2,
    "rotary_dim": 8,
    "type_vocab_size": 2,
    "sliding_window": 16,
    "local_attention": 16,
}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
OWN_SIZES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gemma3_text": {"use_bidirectional_attention": True, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": {"num_key_value_heads": 1},
    "longformer": {"attention_window": 8},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3},
    "bit": STAGES | {"num_groups": 2, "embedding_size": 16, "hidden_sizes": [64, 128]},
    "convnext": STAGES | {"num_stages": 2},
    "convnextv2": STAGES | {"num_stages": 2},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 8, 16], "num_heads": [1, 1, 2]},
    "focalnet": STAGES | {"embed_dim": 16},
    "mobilenet_v1": {"depth_multiplier": 0.1},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "poolformer": STAGES | {"num_encoder_blocks": 2},
    "regnet": STAGES | {"groups_width": 8},
    "resnet": STAGES,
    "segformer": STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]},
    "swin": {"depths": [2, 1], "num_heads": [1, 2], "embed_dim": 16, "window_size": 4},
}
TEXTS = ["the film was very good", "bad", "It is NOT a dog, and it is not a cat!", "we was a meal and " * 30]


@pytest.fixture
def cache(cache):
    """Converting takes most of the time, so CI's two environments share the bundles."""
    return Path(os.environ.get("ARCHITECTURES_CACHE_DIR", cache))


def save(task, name, folder):
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: value for key, value in SIZES.items() if key in defaults and not isinstance(defaults[key], list)}
    sizes |= {"image_size": 32} if "image_size" in defaults else {}
    labels = {"id2label": dict(enumerate(["O", "B-PET", "I-PET"]))} if task.endswith("classification") else {}
    config = transformers.AutoConfig.for_model(name, **sizes | labels | OWN_SIZES.get(name, {}))
    with_own_head = {"deit": transformers.DeiTForImageClassification}  # the Auto class has two to choose from
    with_own_head.get(name, getattr(transformers, CLASSES[task]).from_config)(config).save_pretrained(folder)
    if task == "image-classification":
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        names = ["input_ids", "attention_mask", *["token_type_ids"] * ("type_vocab_size" in defaults)]
        tiny.wordpiece_tokenizer(model_max_length=LIMIT, model_input_names=names).backend_tokenizer.save(
            str(folder / "t")
        )
        special = {f"{kind}_token": f"[{kind.upper()}]" for kind in ("unk", "pad", "cls", "sep", "mask")}
        transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "t"), model_max_length=LIMIT, model_input_names=names, **special
        ).save_pretrained(folder)


def by_label(rankings):
    return [{each["label"]: each["score"] for each in ranked} for ranked in rankings]


def compare(task, folder, predict, tolerance=1e-4):
    """The texts differ in length and go in one call, so that padding is compared too."""
    too_long = [*TEXTS, "good film " * LIMIT]
    if task == "text-classification":
        expected = transformers.pipeline(task, folder, device="cpu")(too_long, top_k=None, truncation=True)
        assert by_label(predict(too_long)) == [pytest.approx(each, abs=tolerance) for each in by_label(expected)]
    elif task == "token-classification":
        pipeline = transformers.pipeline(task, folder, device="cpu", aggregation_strategy="first")
        assert predict(TEXTS) == [entities_by_transformers(pipeline, text) for text in TEXTS]
    elif task == "question-answering":
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        served = predict([{"question": "is it a dog", "context": text} for text in too_long])
        assert served == [answer_in_pytorch(model, tokenizer, "is it a dog", text) for text in too_long]
    elif task == "fill-mask":
        masked = [f"a [MASK] {text}" for text in TEXTS]
        assert predict(masked, top_k=2) == as_ours(transformers.pipeline(task, folder, device="cpu")(masked, top_k=2))
    elif task == "embedding":
        np.testing.assert_allclose(
            predict(too_long), SentenceTransformer(folder).encode(too_long, batch_size=1), atol=tolerance
        )
    elif task == "sparse-embedding":
        for listed, expected in zip(predict(too_long), SparseEncoder(folder).encode(too_long).to_dense(), strict=True):
            served = {each["index"]: each["value"] for each in listed}
            assert [served.get(index, 0) for index in range(len(expected))] == pytest.approx(
                expected.tolist(), abs=tolerance
            )
    else:
        files = [saved(picture(seed=seed)) for seed in (3, 4, 5)]
        expected = transformers.pipeline(task, folder, device="cpu")([Image.open(io.BytesIO(each)) for each in files])
        assert by_label(predict(files)) == [pytest.approx(each, abs=tolerance) for each in by_label(expected)]


def documented_with(layers):
    ways = {"Not fused": layers.plain, "Fused, with a square bias": layers.square, "Fused": layers.linear}
    row = next((way for way, count in ways.items() if count), "None")
    return re.search(rf"^\| {row} \| (.*) \|$", MANUAL, re.MULTILINE)[1].split(", ")


@pytest.mark.parametrize(("task", "name"), CASES)
def test_an_architecture_is_right_or_refused(tmp_path, task, name):
    torch.manual_seed(0)
    save(task, name, tmp_path)
    if name in REFUSED:
        with pytest.raises(ortserve.OrtserveError, match=REFUSED[name]):
            ortserve.load(tmp_path, task=task, provider="cpu")
        assert f"| `{name}` |" in MANUAL
        with ortserve.load(tmp_path, task=task, provider="torch") as model:
            compare(task, str(tmp_path), model.predict)
        return
    for provider in ["openvino"] * is_present("openvino", "CPU") + ["cpu"]:
        with ortserve.load(tmp_path, task=task, provider=provider) as model:
            compare(task, str(tmp_path), model.predict)
            graph = model._opened().version.executor.main
            assert graph.plan.setup.target.provider == provider
    assert not graph.plan.setup.plain_attention
    assert name in documented_with(graph.plan.winner.attention), graph.plan.winner.attention


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize(("task", "name"), [(task, name) for task, name in CASES if name not in REFUSED])
def test_an_architecture_is_right_in_fp16_on_a_gpu(tmp_path, cache, monkeypatch, provider, task, name):
    """The checks at load compare the plain graph with PyTorch, and `verify` then does so for the fused one."""
    monkeypatch.setattr(PROVIDERS[provider], "fast_paths", lambda target: ())
    save(task, name, tmp_path)
    # With random weights, many labels and spans are too close to call.
    accuracy = {"same_label": 0}
    with ortserve.load(tmp_path, task=task, provider=provider, precision="fp16", accuracy=accuracy) as model:
        version = model._opened().version
        assert (version.execution.provider, version.execution.precision) == (provider, "fp16")
        if task not in ("token-classification", "question-answering", "fill-mask"):
            compare(task, str(tmp_path), model.predict, tolerance=3e-2)
    graph, checked = version.built.bundle.graphs[MAIN_GRAPH], version.executor.main
    fused = checked.plan.setup.model_copy(update={"fast_paths": [FastPath.FUSED], "limits": Limits(2, 2 * LIMIT)})
    longest = FLASH_QUERIES if version.execution.software else math.inf
    probes = [each for each in graph.probes if graph.spec.length_of(each.inputs) < longest]
    assert verify(open_engine(graph, fused, Cache(cache)), probes, fused).allows >= checked.verification.allows


def test_at_least_60_architectures_are_served():
    assert len({name for _, name in CASES} - REFUSED.keys()) >= 60
