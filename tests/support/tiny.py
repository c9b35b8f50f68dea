"""Tiny models with seeded weights, saved as users save real ones."""

import string
import textwrap

import numpy as np
import onnx
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "the dog cat was good bad and film a it is not very meal we".split()  # noqa: SIM905
TEXTS = ["the film was very good", "bad", "It is NOT a dog, and it is not a cat!", "", "naïve 東京 🙂", "we " * 20]
_PIECES = [*WORDS, *(set(string.ascii_lowercase + ".,!?") - {"a"}), *(f"##{each}" for each in string.ascii_lowercase)]
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *sorted(_PIECES)]
# Large initial weights, so that a wrong token or a leak through padding moves the answer visibly.
_SIZES = {"vocab_size": len(VOCABULARY), "initializer_range": 0.3}
ENCODER = _SIZES | {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 48,
    "pad_token_id": 1,
}


def wordpiece_tokenizer(**options):
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(VOCABULARY)}, **options)


def save_text_model(folder, model_class, tokenizer=None, **config):
    torch.manual_seed(0)
    model_class(model_class.config_class(**ENCODER | config)).save_pretrained(folder)
    (wordpiece_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


def save_answerer(folder):
    """Long enough for windows to overlap by the full 128 tokens."""
    save_text_model(folder, transformers.BertForQuestionAnswering, max_position_embeddings=420, num_hidden_layers=1)


def save_tagger(folder):
    labels = dict(enumerate(["O", "B-PET", "I-PET", "B-<b>", "I-<b>"]))  # one looks like markup, for the console
    save_text_model(folder, transformers.BertForTokenClassification, id2label=labels, num_hidden_layers=1)


def save_gpt2_classifier(folder):
    """Has no pad token, and adds no special tokens."""
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(VOCABULARY)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **_SIZES, n_embd=16, n_layer=1, n_head=2, n_positions=48, num_labels=1, problem_type="regression"
    )
    transformers.GPT2ForSequenceClassification(config).save_pretrained(folder)


def save_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    base = save_text_model(
        folder.with_name(".encoder"), transformers.BertModel, wordpiece_tokenizer(do_lower_case=False)
    )
    modules = [
        Transformer(str(base), max_seq_length=24, do_lower_case=True),
        Pooling(16, ("cls", "max", "mean", "weightedmean", "lasttoken")),
        Dense(80, 12),
        Normalize(),
    ]
    model = SentenceTransformer(modules=modules, prompts={"query": "it is "}, default_prompt_name="query")
    model.save(str(folder), create_model_card=False)


def save_image_classifier(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=7)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.8).save_pretrained(folder)


def write_model(folder, config, **files):
    """Each keyword is a Python file beside the model.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.yaml").write_text(textwrap.dedent(config))
    for name, code in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(code))
    return folder


def write_scaling_module(folder, config, factor):
    code = f"""
        import torch
        class build(torch.nn.Module):
            def forward(self, x):
                return x * {factor}
    """
    return write_model(folder, config, model=code)


def save_onnx(path, graph, opset=20):
    """From ONNX's text format. These build in a second, so tests that are not about PyTorch use them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}'), path)
    return path


def save_scaler(path, factor=2):
    return save_onnx(path, f"g (float[N, 3] x) => (float[N, 3] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")


def save_spinner(path):
    """Counts up to its input, at about a million a second, so that a test can choose how long a row runs."""
    step = "step (int64 i, bool go, float[1, 1] x) => (bool on, float[1, 1] y) { on = Identity(go)  y = Add(x, one) }"
    loop = f"n = ReduceMax<keepdims = 0>(count)  total = Loop<body = {step}>(n, yes, zero)"
    constants = "float one = {1}, float[1, 1] zero = {0}, bool yes = {1}"
    return save_onnx(path, f"g (int64[N, 1] count) => (float[1, 1] total) <{constants}> {{ {loop} }}")


def save_heavy_scaler(path, factor):
    """Multiplies by `factor`, through 16 MB of weights, so that a version left in memory shows."""
    model = onnx.load(save_scaler(path.with_name(".light.onnx"), factor))
    model.graph.node[0].input[0] = "same"
    for *inputs, output in (("kept", "gather", "same"), ("wide", "keep", "kept"), ("x", "spread", "wide")):
        model.graph.node.insert(0, onnx.helper.make_node("MatMul", inputs, [output]))
    keep = np.eye(2048, dtype=np.float32)  # square: the memory of wide activations would vary from load to load
    for name, array in {"spread": keep[:3], "keep": keep, "gather": keep[:, :3]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)


def save_attention(path):
    """A row of n numbers takes memory for n * n."""
    nodes = "t = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, t)  shares = Softmax(scores)  y = MatMul(shares, x)"
    return save_onnx(path, f"g (float[N, L, 1] x) => (float[N, L, 1] y) {{ {nodes} }}")


def save_echo(path):
    return save_onnx(path, "g (float[N, L] x) => (float[N, L] y) { y = Identity(x) }")


def save_repeater(path, times):
    """For a large reply to a small request."""
    constants = f"int64[2] times = {{1, {times}}}"
    return save_onnx(path, f"g (float[N, 1] x) => (float[N, {times}] y) <{constants}> {{ y = Tile(x, times) }}")
