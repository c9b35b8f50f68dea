# Not part of the chart: set the image, and `kubectl apply -f` this file where KServe is installed. Then, in an
# InferenceService:
#
#   spec:
#     predictor:
#       model:
#         modelFormat: {name: ortserve}
#         protocolVersion: v2
#         storageUri: pvc://models/sentiment    # a model folder or a built bundle
#
# KServe picks this runtime only if the InferenceService sets `protocolVersion: v2` or `runtime: ortserve`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: ortserve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    - name: ortserve
      version: "1"
      autoSelect: true
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: registry.example.org/you/ortserve:0.1.0-openvino
      command: [ortserve, serve, /mnt/models]
      # KServe's clients call the model by the InferenceService's name.
      args: ["--name={{.Name}}", --port=8080, --drain-seconds=5, --log-format=json]
      ports:
        - containerPort: 8080
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 10
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: cache, mountPath: /cache}
  volumes:
    - name: cache
      emptyDir: {}
