"""Every kind of retrieval model, adapter and tokenizer file, against the library's own call."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

import ortserve
from tests.support import saved, tiny
from tests.support.saved import PAIRS, classifier, refusal
from tests.support.server import serving
from tests.support.service import service_for

pytestmark = pytest.mark.usefixtures("own_cache")

TEXTS = [*tiny.TEXTS, "good " * 60]


def predictions(folder, inputs, parameters=None, **keys):
    with ortserve.load(folder, provider="cpu", **keys) as model:
        return model.predict(inputs, **parameters or {})


def assert_like_the_pipeline(folder, reference=None, texts=TEXTS, max_length=48):
    pipeline = transformers.pipeline("text-classification", str(reference or folder), device="cpu")
    expected = pipeline(texts, truncation=True, max_length=max_length)
    assert [best for best, _ in predictions(folder, texts)] == [pytest.approx(each, abs=1e-4) for each in expected]


@pytest.mark.parametrize(
    ("save", "parameters", "options"),
    [
        (saved.modular_cross_encoder, {}, {}),
        (saved.causal_cross_encoder, {}, {}),
        (saved.causal_cross_encoder, {"prompt_name": "food"}, {}),
        (lambda folder: saved.cross_encoder(folder, activation_fn=torch.nn.Tanh()), {}, {}),
        (
            lambda folder: saved.cross_encoder(folder, activation_fn=torch.nn.Identity()),
            {},
            {"activation_fn": torch.sigmoid},
        ),
        (lambda folder: saved.cross_encoder(folder, num_labels=3), {}, {"apply_softmax": True}),
    ],
    ids=["modules", "causal", "causal with another prompt", "own activation", "raw scores", "three labels"],
)
def test_rerankers(tmp_path, save, parameters, options):
    folder, pairs = save(tmp_path), [*PAIRS, ("  a cat ", " the film ")]
    served = predictions(folder, [{"text": query, "text_pair": text} for query, text in pairs], parameters)
    scores = [[each["score"] for each in sorted(ranked, key=lambda each: each["label"])] for ranked in served]
    expected = CrossEncoder(str(folder), max_length=48).predict(pairs, **parameters, **options)
    np.testing.assert_allclose(np.squeeze(scores), expected, atol=1e-4)


@pytest.mark.anyio
async def test_each_window_of_a_long_document_has_the_whole_chat_template(tmp_path, cache):
    folder, words = saved.causal_cross_encoder(tmp_path), list(np.random.choice(tiny.WORDS, 80))
    async with service_for(folder, cache) as service:
        body = {"query": "a cat", "texts": [" ".join(words)], "max_chunks_per_doc": 3, "truncate": False}
        (result,) = (await service.http.post("/rerank", json=body)).json()
    pairs = [("a cat", " ".join(words[start : start + 36])) for start in (0, 27, 54)]  # the rest takes 12 tokens
    assert result["score"] == pytest.approx(CrossEncoder(str(folder)).predict(pairs).max(), abs=1e-4)


def test_pooling_that_leaves_the_prompt_out(tmp_path):
    folder = saved.embedder(
        tmp_path, False, prompts={"query": "it is a ", "document": "we "}, default_prompt_name="query"
    )
    reference = SentenceTransformer(str(folder))
    with ortserve.load(folder, provider="cpu", prompts={"none": ""}) as model:
        for name, prompt in {None: "it is a ", "document": "we ", "none": ""}.items():
            np.testing.assert_allclose(
                model.predict(TEXTS, prompt_name=name), reference.encode(TEXTS, prompt=prompt), atol=1e-5
            )


def test_a_family_that_needs_prefixes_warns_until_it_has_them(tmp_path, logged_warnings):
    folder = saved.embedder(tmp_path).rename(tmp_path / "e5-small-v2")
    predictions(folder, "a", prompts={"query": "query: "})
    assert not logged_warnings()
    predictions(folder, "a")
    assert 'Add `prompts: {query: "query: ", document: "passage: "}`' in logged_warnings()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_active_dims": 4, "prompts": {"query": "we "}, "default_prompt_name": "query"},
        {"model_class": transformers.BertModel},
    ],
    ids=["splade", "four values and a prompt", "autoencoder"],
)
def test_sparse_embeddings(tmp_path, options):
    folder = saved.sparse_encoder(tmp_path, **options)
    expected = SparseEncoder(str(folder)).encode(TEXTS).to_dense().numpy()
    served = np.zeros_like(expected)
    for row, listed in zip(served, predictions(folder, TEXTS), strict=True):
        row[[each["index"] for each in listed]] = [each["value"] for each in listed]
    np.testing.assert_allclose(served, expected, atol=1e-4)


def test_teis_sparse_route(tmp_path, cache):
    expected = SparseEncoder(str(folder := saved.sparse_encoder(tmp_path))).encode("a dog").to_dense().numpy()
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache) as server:
        for path in ("/embed_sparse", "/"):
            (listed,) = server.http.post(path, json={"inputs": "a dog"}).json()
            assert [x["index"] for x in listed] == np.flatnonzero(expected).tolist()
            np.testing.assert_allclose([x["value"] for x in listed], expected[expected > 0], atol=1e-4)


def test_an_adapter_alone_follows_its_base_model(tmp_path):
    saved.with_lora(classifier(tmp_path / "base"), tmp_path / "adapter")
    assert_like_the_pipeline(tmp_path / "adapter")
    classifier(tmp_path / "base", initializer_range=0.5)
    assert_like_the_pipeline(tmp_path / "adapter")


def test_an_adapter_does_not_hide_a_missing_head(tmp_path):
    import peft

    base = tiny.save_text_model(tmp_path, transformers.BertForMaskedLM, **saved.ONE_LAYER)
    model = transformers.AutoModelForMaskedLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query"])).save_pretrained(base)
    assert "no weights for" in refusal(base, task="text-classification")


@pytest.mark.parametrize(
    ("model_class", "file"),
    [
        (transformers.XLMRobertaForSequenceClassification, "sentencepiece.bpe.model"),
        (transformers.DebertaV2ForSequenceClassification, "spm.model"),
    ],
)
def test_a_folder_whose_only_tokenizer_file_is_sentencepieces(tmp_path, model_class, file):
    model_class(model_class.config_class(**tiny.ENCODER | saved.ONE_LAYER)).save_pretrained(tmp_path)
    with (tmp_path / file).open("wb") as out:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.TEXTS * 9),
            model_writer=out,
            vocab_size=34,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    assert_like_the_pipeline(tmp_path, texts=tiny.TEXTS[:3])


def test_a_classifier_that_is_only_an_onnx_file(tmp_path):
    original = classifier(tmp_path / "original")
    folder = saved.only_onnx(original, tmp_path / "m", transformers.BertForSequenceClassification, "logits")
    assert_like_the_pipeline(folder, original)
    assert "needs PyTorch weights" in refusal(folder, provider="torch")


def test_a_cross_encoder_that_is_only_an_onnx_file_keeps_its_prompt_and_does_not_lose_its_activation(tmp_path):
    original = saved.cross_encoder(tmp_path, prompts={"q": "we "}, default_prompt_name="q")
    folder = saved.only_onnx(original, tmp_path / "onnx", transformers.BertForSequenceClassification, "logits")
    shutil.copytree(original, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    pairs = [*PAIRS, ("the dog", "")]
    served = predictions(folder, [{"text": query, "text_pair": text} for query, text in pairs])
    expected = CrossEncoder(str(original), max_length=48).predict(pairs)
    np.testing.assert_allclose([each["score"] for (each,) in served], expected, atol=1e-4)
    settings = folder / "config_sentence_transformers.json"
    settings.write_text(settings.read_text().replace("Sigmoid", "Tanh"))
    assert "Tanh; serve the original" in refusal(folder)


def test_an_embedder_that_is_only_an_onnx_file_pools_as_its_config_or_its_modules_say(tmp_path):
    original = saved.embedder(tmp_path)
    folder = saved.only_onnx(original, tmp_path / "onnx", transformers.BertModel, "last_hidden_state")
    assert "`pooling: cls` or `pooling: mean`" in refusal(folder)
    for mode in ("mean", "cls"):
        expected = SentenceTransformer(modules=[Transformer(str(tmp_path / ".encoder")), Pooling(16, mode)]).encode(
            TEXTS
        )
        for source in (folder, tmp_path / ".encoder"):
            with ortserve.load(source, task="embedding", pooling=mode, provider="cpu") as model:
                np.testing.assert_allclose(model.predict(TEXTS), expected, atol=1e-5)
    pooling = original / "1_Pooling/config.json"
    pooling.write_text(json.dumps(json.loads(pooling.read_text()) | {"pooling_mode": "cls"}))
    shutil.copytree(original, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    np.testing.assert_allclose(predictions(folder, TEXTS), SentenceTransformer(str(original)).encode(TEXTS), atol=1e-5)
    assert "the model has its own (cls)" in refusal(folder, pooling="mean")


def test_the_longest_input_is_checked_beyond_1024_tokens(tmp_path, cache):
    folder = classifier(tmp_path, max_position_embeddings=3000)
    assert_like_the_pipeline(folder, texts=["good bad " * 2000], max_length=3000)
    with ortserve.load(folder, provider="cpu") as model:
        manifest = json.loads((cache / "bundles" / model.version / "bundle.json").read_text())
    assert manifest["compared_with"].endswith("up to 3000 tokens")
