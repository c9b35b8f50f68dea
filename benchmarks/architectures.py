"""`make architectures`: wraps many kinds of model, and prints error and speed against PyTorch as a Markdown table."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import nn

from ortserve import ConversionError, OpenVINOProviderOptions, ORTInferenceModule
from ortserve.convert.structure import flatten
from ortserve.runtime.agreement import relative_error

TEXT_SHAPES = [(1, 16), (4, 33), (2, 128)]


def tokens(shape):
    mask = torch.ones(shape, dtype=torch.int64)
    mask[1:, shape[1] // 2 :] = 0
    return {"input_ids": torch.randint(100, 20_000, shape), "attention_mask": mask}


def hub(name, head="AutoModel"):
    return lambda: getattr(transformers, head).from_pretrained(name)


def text(name, head="AutoModel"):
    return hub(name, head), [tokens(shape) for shape in TEXT_SHAPES]


def floats(name, *shapes):
    return [{name: torch.randn(shape)} for shape in shapes]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU())
        self.up, self.head = nn.ConvTranspose2d(64, 32, 2, stride=2), nn.Conv2d(64, 2, 1)

    def forward(self, input):
        skip = self.down(input)
        return self.head(torch.cat([skip, self.up(self.middle(skip))], 1))


class PackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 128, batch_first=True)

    def forward(self, input):
        lengths = (input[..., 0] > -2).sum(1)
        return self.lstm(nn.utils.rnn.pack_padded_sequence(input, lengths, True, enforce_sorted=False))[1]


def architectures():
    images = floats("pixel_values", (1, 3, 224, 224), (2, 3, 224, 224), (3, 3, 224, 224))
    any_images = floats("pixel_values", (1, 3, 224, 224), (2, 3, 168, 252), (3, 3, 112, 112))
    sequences = floats("input", (1, 20, 64), (8, 50, 64), (3, 7, 64))
    prompts = [{"decoder_input_ids": torch.randint(100, 20_000, shape)} for shape in [(1, 4), (4, 9), (2, 2)]]
    speech = floats("input_features", (1, 80, 3000), (4, 80, 3000), (2, 80, 3000))
    return {
        "BERT": text("google-bert/bert-base-uncased"),
        "RoBERTa": text("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
        "DistilBERT": text("distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering"),
        "MPNet": text("sentence-transformers/all-mpnet-base-v2"),
        "GPT-2, with its cache": text("openai-community/gpt2", "AutoModelForCausalLM"),
        "T5": (
            hub("google-t5/t5-small"),
            [tokens(shape) | each for shape, each in zip(TEXT_SHAPES, prompts, strict=True)],
        ),
        "ViT": (hub("google/vit-base-patch16-224", "AutoModelForImageClassification"), images),
        "ResNet-50": (hub("microsoft/resnet-50", "AutoModelForImageClassification"), any_images),
        "DINOv2": (hub("facebook/dinov2-small"), any_images),
        "wav2vec2": (
            hub("facebook/wav2vec2-base-960h", "AutoModelForCTC"),
            floats("input_values", (1, 16_000), (2, 24_000), (1, 8_123)),
        ),
        "Whisper": (hub("openai/whisper-tiny"), [audio | each for audio, each in zip(speech, prompts, strict=True)]),
        "LSTM, bidirectional": (lambda: nn.LSTM(64, 128, 2, batch_first=True, bidirectional=True), sequences),
        "GRU": (lambda: nn.GRU(64, 128, 2, batch_first=True), sequences),
        "Elman RNN": (lambda: nn.RNN(64, 128, batch_first=True), sequences),
        "LSTM on packed sequences": (PackedLSTM, sequences),
        "nn.TransformerEncoder": (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 3),
            [{"src": each["input"]} for each in sequences],
        ),
        "Dilated 1-D convolutions": (
            lambda: nn.Sequential(nn.Conv1d(8, 64, 5), nn.BatchNorm1d(64), nn.GELU(), nn.Conv1d(64, 64, 3, dilation=4)),
            floats("input", (1, 8, 500), (4, 8, 2000), (2, 8, 77)),
        ),
        "U-Net": (UNet, floats("input", (1, 3, 64, 64), (2, 3, 128, 96), (3, 3, 32, 32))),
    }


def median_s(call: Callable[[], object]) -> float:
    durations = []
    while len(durations) < 3 or sum(durations) < 0.4:
        started = time.perf_counter()
        call()
        durations.append(time.perf_counter() - started)
    return statistics.median(durations)


@torch.no_grad()
def measure(model: nn.Module, calls: list[dict], provider: str) -> str:
    wrapper = ORTInferenceModule(model.eval(), provider_options=OpenVINOProviderOptions(provider))
    errors, speeds, graphs = [], [], set()
    for inputs in calls:
        try:
            actual = wrapper(**inputs)
        except ConversionError as error:
            return f"Refused: {str(error)[:160]} | |"
        graphs.add(wrapper._graph_for(**inputs))
        pairs = zip(flatten(actual, share=False)[0], flatten(model(**inputs), share=False)[0], strict=True)
        errors += [relative_error(ours.numpy(), theirs.numpy()) for ours, theirs in pairs]
        speeds.append(
            median_s(lambda inputs=inputs: model(**inputs)) / median_s(lambda inputs=inputs: wrapper(**inputs))
        )
    return f"{max(errors):.0e} | {', '.join(f'{speed:.2f}' for speed in speeds)} | {len(graphs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names")
    parser.add_argument("--provider", default="openvino", choices=["openvino", "cpu"])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print("| Model | Largest relative error | Speed over PyTorch at each shape | Graphs |\n| --- | --- | --- | --- |")
    for name, (load, calls) in architectures().items():
        if not options.only or any(part.lower() in name.lower() for part in options.only):
            try:
                model = load()
            except OSError as error:
                print(f"| {name} | Not downloaded: {type(error).__name__} | | |")
                continue
            print(f"| {name} | {measure(model, calls, options.provider)} |", flush=True)


if __name__ == "__main__":
    main()
