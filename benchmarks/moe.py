"""`python -m benchmarks.moe`: a top-1 layer of 8 experts on ONNX Runtime, against running all 8 on every token."""

from functools import partial

import torch
from torch import nn

from benchmarks.alternating import median_ms
from ort_moe.experts import MergedFFNExpert
from ort_moe.moe import MixtureOfExpertsFunc
from ort_moe.topKgate import TopKGate
from ortserve import OpenVINOProviderOptions, ORTInferenceModule
from ortserve.errors import DeviceError


class AllExperts(nn.Module):
    """The same answer, by masking."""

    def __init__(self, layer: nn.Module):
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, chosen = self.layer.gate.wg(x).softmax(-1).max(-1, keepdim=True)
        experts = self.layer.moe_experts.separately()
        return sum(expert(x) * (weight * (chosen == number)) for number, expert in enumerate(experts))


def main() -> None:
    torch.manual_seed(0)
    layer, tokens = (
        MixtureOfExpertsFunc(TopKGate(256, 8, k=1), MergedFFNExpert(256, 1024, 8)).eval(),
        torch.randn(8, 128, 256),
    )
    for provider in ("cpu", "openvino"):
        options = OpenVINOProviderOptions(provider)
        routed, dense = (ORTInferenceModule(each, provider_options=options) for each in (layer, AllExperts(layer)))
        try:
            torch.testing.assert_close(routed(tokens), dense(tokens), atol=1e-4, rtol=1e-4)
        except DeviceError as error:
            print(error)
            continue
        ours, theirs = median_ms(partial(routed, tokens), partial(dense, tokens), rounds=50)
        print(f"{routed.execution.provider}: routed {ours:.1f} ms, all 8 experts {theirs:.1f} ms: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
