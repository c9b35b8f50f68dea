"""More kinds of tiny model, each saved by the library that users save it with."""

import json

import pytest
import torch
import transformers

import ortserve
from tests.support import tiny

PAIRS = [("the dog", text) for text in (*tiny.TEXTS, "good " * 60)]
ONE_LAYER = {"num_hidden_layers": 1}
RERANKER_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }} ? {% elif m.role == 'query' %}"
    "we {{ m.content | trim }} ! {% else %}it {{ m.content }} , {% endif %}{% endfor %}is it good"
)


def save(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def encoder(folder, model_class=transformers.BertModel, **config):
    return str(tiny.save_text_model(folder / ".encoder", model_class, **ONE_LAYER | config))


def cross_encoder(folder, num_labels=1, **options):
    from sentence_transformers import CrossEncoder

    base = encoder(folder, transformers.BertForSequenceClassification, num_labels=num_labels)
    return save(CrossEncoder(base, **options), folder / "m")


def modular_cross_encoder(folder):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Dense, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    scores = Dense(16, 1, activation_function=None, module_output_name="scores")
    return save(CrossEncoder(modules=[Transformer(encoder(folder)), Pooling(16), scores]), folder / "m")


def causal_cross_encoder(folder):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    tokenizer = tiny.wordpiece_tokenizer(chat_template=RERANKER_TEMPLATE)
    base = tiny.save_text_model(
        folder / ".lm", transformers.Qwen3ForCausalLM, tokenizer, num_key_value_heads=2, head_dim=8, **ONE_LAYER
    )
    answer = LogitScore(*tokenizer.convert_tokens_to_ids(["good", "bad"]))
    modules = [Transformer(str(base), transformer_task="text-generation"), answer]
    return save(
        CrossEncoder(modules=modules, prompts={"pets": "the dog", "food": "a meal"}, default_prompt_name="pets"),
        folder / "m",
    )


def embedder(folder, include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    modules = [Transformer(encoder(folder)), Pooling(16, include_prompt=include_prompt), Normalize()]
    return save(SentenceTransformer(modules=modules, **options), folder / "m")


def sparse_encoder(folder, model_class=transformers.BertForMaskedLM, **options):
    from sentence_transformers import SparseEncoder

    sizes = {} if model_class is transformers.BertForMaskedLM else {"hidden_size": 128}  # the default keeps 256 of 512
    return save(SparseEncoder(encoder(folder, model_class, **sizes), **options), folder / "m")


def with_lora(base, out):
    """Returns the adapted model."""
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(base), config)
    model.save_pretrained(out)
    return model.eval()


def only_onnx(source, folder, model_class, output):
    """As Optimum exports it: a config, a tokenizer and onnx/model.onnx."""
    model, tokenizer = model_class.from_pretrained(source), transformers.AutoTokenizer.from_pretrained(source)
    (folder / "onnx").mkdir(parents=True)
    inputs = dict(tokenizer(["the dog", "a very good film"], padding=True, return_tensors="pt"))
    sizes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in inputs}
    torch.onnx.export(
        model, (), folder / "onnx/model.onnx", kwargs=inputs, dynamic_shapes=sizes, output_names=[output], verbose=False
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"_name_or_path": ""}))
    return folder


def refusal(folder, **keys):
    with pytest.raises(ortserve.OrtserveError) as error:
        ortserve.load(folder, **{"provider": "cpu"} | keys)
    return str(error.value)


def classifier(folder, **config):
    return tiny.save_text_model(folder, transformers.BertForSequenceClassification, **ONE_LAYER | config)
