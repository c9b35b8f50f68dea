source: microsoft/resnet-50
task: image-classification
optional: true
backend: GPU           # an Intel GPU, in FP16
fallbacks:
  - backend: CPU       # OpenVINO on the CPU, in FP32
  - provider: cpu
