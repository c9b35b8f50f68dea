"""What `ORTInferenceModule` adds to a bare `InferenceSession.run`: MiniLM, one text of 32 tokens."""

import statistics
import time

import torch
import transformers

from ortserve import OpenVINOProviderOptions, ORTInferenceModule


def overhead(model: torch.nn.Module, provider: str) -> str:
    inputs = {"input_ids": torch.randint(1000, 20_000, (1, 32)), "attention_mask": torch.ones(1, 32, dtype=torch.int64)}
    wrapper = ORTInferenceModule(model, provider_options=OpenVINOProviderOptions(provider))
    session = wrapper._graph_for(**inputs).session._session
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    calls = {"bare": lambda: session.run(None, arrays), "wrapped": lambda: wrapper(**inputs)}
    durations = {name: [] for name in calls}
    for _ in range(1000):  # alternating, so that a change in the machine's speed meets both
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            durations[name].append(time.perf_counter() - started)
    bare, wrapped = (statistics.median(each) * 1000 for each in durations.values())
    return f"{provider}: bare {bare:.2f} ms, wrapped {wrapped:.2f} ms, {wrapped / bare - 1:+.1%}"


if __name__ == "__main__":
    minilm = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for name in ("openvino", "cpu"):
        print(overhead(minilm, name))
