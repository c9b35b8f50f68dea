"""Models with random weights and the sizes of real ones, so that a benchmark needs no download."""

import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import BertWordPieceTokenizer

_VOCABULARY = 30_522
_TEXT_MODELS = {
    "tiny-bert": (
        transformers.BertForSequenceClassification,
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32},
    ),
    "minilm": (
        transformers.BertModel,
        {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536},
    ),
    "distilbert": (transformers.DistilBertForSequenceClassification, {}),
}


def save_text_model(name: str, folder: Path, texts: list[str]) -> Path:
    """Its vocabulary is learnt from `texts`, which then have about as many tokens as with the real one."""
    model_class, sizes = _TEXT_MODELS[name]
    torch.manual_seed(0)
    # Larger weights than usual, so that different texts get visibly different answers.
    model_class(model_class.config_class(vocab_size=_VOCABULARY, initializer_range=0.05, **sizes)).save_pretrained(
        folder
    )
    _tokenizer(texts, model_max_length=512).save_pretrained(folder)
    return folder


def save_qwen3_embedder(folder: Path, texts: list[str]) -> None:
    """Qwen3-Embedding-0.6B's layers and pooling. It reads only 1,024 tokens, which keeps its conversion short."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    config = transformers.Qwen3Config(vocab_size=_VOCABULARY, num_attention_heads=16, num_key_value_heads=8, **sizes)
    names = ["input_ids", "attention_mask"]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as plain:
        transformers.Qwen3Model(config).save_pretrained(plain)
        _tokenizer(texts, model_max_length=1024, padding_side="left", model_input_names=names).save_pretrained(plain)
        modules = [Transformer(plain), Pooling(config.hidden_size, "lasttoken"), Normalize()]
        SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)


def _tokenizer(texts: list[str], **options: object) -> transformers.BertTokenizer:
    learner = BertWordPieceTokenizer()
    learner.train_from_iterator(texts, _VOCABULARY, min_frequency=1, show_progress=False)
    return transformers.BertTokenizer(vocab=learner.get_vocab(), **options)


def save_resnet_50(folder: Path) -> Path:
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    with torch.no_grad():  # until batch norm has seen some data, the values grow with each layer and overflow FP16
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        model(torch.randn(4, 3, 224, 224))
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}, crop_pct=0.875).save_pretrained(folder)
    return folder
