# FP32 on the CPU, with whichever provider is faster on each node.
device: {provider: auto, precision: fp32}
