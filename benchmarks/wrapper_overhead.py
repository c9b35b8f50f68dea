"""What `ORTInferenceModule` adds to a bare `InferenceSession.run`: MiniLM, one text of 32 tokens."""

import torch
import transformers

from benchmarks.alternating import median_ms
from ortserve import OpenVINOProviderOptions, ORTInferenceModule


def overhead(model: torch.nn.Module, provider: str) -> str:
    inputs = {"input_ids": torch.randint(1000, 20_000, (1, 32)), "attention_mask": torch.ones(1, 32, dtype=torch.int64)}
    wrapper = ORTInferenceModule(model, provider_options=OpenVINOProviderOptions(provider))
    session = wrapper._graph_for(**inputs).session._session
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    bare, wrapped = median_ms(lambda: session.run(None, arrays), lambda: wrapper(**inputs), rounds=1000)
    return f"{provider}: bare {bare:.2f} ms, wrapped {wrapped:.2f} ms, {wrapped / bare - 1:+.1%}"


if __name__ == "__main__":
    minilm = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for name in ("openvino", "cpu"):
        print(overhead(minilm, name))
