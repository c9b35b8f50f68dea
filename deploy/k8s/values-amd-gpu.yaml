# Needs AMD's GPU device plugin, and an image built with EXTRA=webgpu.
# For an Intel GPU, replace the resource.
image: {flavour: webgpu}
device: {provider: webgpu, precision: fp32}
resources:
  limits:
    memory: 8Gi
    amd.com/gpu: 1

# A node's one device cannot serve an old pod and a new one at once, so the old one goes first. Two replicas or more
# keep serving meanwhile. With a spare device, use maxUnavailable: 0 and maxSurge: 1.
strategy:
  rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
# CPU use says little about an accelerator's load: scale with `mode: queue`.
autoscaling: {mode: none}
