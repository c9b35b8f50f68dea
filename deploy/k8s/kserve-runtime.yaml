# Not part of the chart: `kubectl apply -f` it where KServe is installed, after setting the image. Then, in an
# InferenceService, give `modelFormat: {name: ortserve}` and the `storageUri` of a model folder or a built bundle.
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
      # A model is named after its folder, and KServe's clients use the InferenceService's name.
      command:
        - sh
        - -c
        - mkdir -p /cache/served && ln -sfn /mnt/models "/cache/served/$0" && exec ortserve serve "/cache/served/$0" "$@"
      args: ["{{.Name}}", --port=8080, --drain-seconds=5, --log-format=json]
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
