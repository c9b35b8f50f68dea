# Needs Intel's NPU device plugin, and an image built with INTEL_DRIVERS=1 and Intel's NPU driver and Level Zero loader.
image: {flavour: intel}
device: {provider: openvino, backend: NPU, precision: fp16}
resources:
  limits:
    npu.intel.com/accel: 1
nodeSelector: {intel.feature.node.kubernetes.io/npu: "true"}

# A node's one device cannot serve an old pod and a new one at once, so the old one goes first. Two replicas or more
# keep serving meanwhile. With a spare device, use maxUnavailable: 0 and maxSurge: 1.
strategy:
  rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
# CPU use says little about an accelerator's load: scale with `mode: queue`.
autoscaling: {mode: none}
