"""Models with random weights and the sizes of real ones, so that a benchmark needs no download."""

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
    learner = BertWordPieceTokenizer()
    learner.train_from_iterator(texts, _VOCABULARY, min_frequency=1, show_progress=False)
    torch.manual_seed(0)
    # Larger weights than usual, so that different texts get visibly different answers.
    model_class(model_class.config_class(vocab_size=_VOCABULARY, initializer_range=0.05, **sizes)).save_pretrained(
        folder
    )
    transformers.BertTokenizer(vocab=learner.get_vocab(), model_max_length=512).save_pretrained(folder)
    return folder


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
