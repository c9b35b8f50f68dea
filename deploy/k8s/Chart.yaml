apiVersion: v2
name: ortserve
description: Serves PyTorch models on ONNX Runtime.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
