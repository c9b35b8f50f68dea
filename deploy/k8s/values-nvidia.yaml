# Needs NVIDIA's device plugin, a driver for CUDA 13, and an image built with EXTRA=cuda.
# Set runtimeClassName too, unless NVIDIA's runtime is the nodes' default.
image: {flavour: cuda}
device: {provider: cuda, precision: fp32}
resources:
  limits:
    memory: 8Gi
    nvidia.com/gpu: 1
tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

# A node's one device cannot serve an old pod and a new one at once, so the old one goes first. Two replicas or more
# keep serving meanwhile. With a spare device, use maxUnavailable: 0 and maxSurge: 1.
strategy:
  rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
# CPU use says little about an accelerator's load: scale with `mode: queue`.
autoscaling: {mode: none}
