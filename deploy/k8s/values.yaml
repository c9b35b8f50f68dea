image:
  repository: ""            # required: build and push it first; see docs/deployment.md
  tag: ""                   # default: <appVersion>-<flavour>
  flavour: openvino
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each entry is a model.yaml, such as `sentiment: {source: distilbert/distilbert-base-uncased-finetuned-sst-2-english}`.
# Without this, modelsVolume and store.url, the models in the image are served.
models: {}
# A volume that holds a folder for each model, such as `persistentVolumeClaim: {claimName: models}`.
modelsVolume: {}
store:
  url: ""                   # a folder of models in an object store, such as s3://bucket/models
  existingSecret: ""        # each of its keys becomes a variable, such as AWS_ACCESS_KEY_ID; also for a model's `source`
# Reload changed models inside the running pods, instead of rolling out new ones. A model's `rollout` needs this.
watch: false
# Let requests load and unload models. Needs apiKey or keysFile. A request reaches only one pod.
allowControl: false

# on-demand lists every model, and loads each when a request needs it. A model's own `load` comes first.
load: at-start
maxModelMemory: ""          # for each pod, such as 1GB or 512Mi; by default it follows from resources.limits.memory
idleSeconds: null           # unloads an on-demand model that had no request for this long

# For every model; empty leaves the choice to each model.
device:
  provider: ""
  backend: ""
  precision: ""

server:
  drainSeconds: 5           # for routing to learn that a pod is leaving
  timeoutMs: 60000
  uploadSeconds: 30
  maxQueueSeconds: null     # by default 10, or 40 for models of sound and those that generate text
  startupSeconds: 900       # the longest that downloading and converting every model may take
  logFormat: json
# Any other setting, such as `{name: ORTSERVE_ROOT_PATH, value: /ml}`, ORTSERVE_CORS_ORIGIN or OTEL_EXPORTER_OTLP_ENDPOINT.
extraEnv: []

cache:
  existingClaim: ""         # ReadWriteMany, if pods are on several nodes; empty uses an emptyDir
  sizeLimit: 20Gi

apiKey: {existingSecret: "", key: api-key}
# Several callers, each with its own key. Running pods follow an edit of the Secret, within a minute or two.
keysFile: {existingSecret: "", key: keys.yaml}
hubToken: {existingSecret: "", key: token}
# For a cloud identity, in place of a store's keys: `annotations: {eks.amazonaws.com/role-arn: ...}`.
serviceAccount: {create: false, name: "", annotations: {}}

resources:
  requests: {cpu: "2", memory: 2Gi}
  # The server makes a stream for each core of the limit. Without one it would take every core of the node.
  # Memory must cover the idle server, ORTSERVE_MAX_QUEUE_BYTES (512 MiB for all models together) and an allowance for
  # running; see docs/operating.md#memory.
  limits: {cpu: "2", memory: 4Gi}

replicaCount: 2             # when autoscaling.mode is none
autoscaling:
  mode: cpu                 # cpu, queue (needs KEDA, monitoring.enabled and prometheusUrl) or none
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 70
  queuedSeconds: 0.2        # for each pod
  prometheusUrl: ""

strategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
disruptionBudget: {enabled: true, maxUnavailable: 1}
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
supplementalGroups: []      # the group that owns the device files on the nodes, for an AMD or Intel device
podAnnotations: {}
podLabels: {}

service: {type: ClusterIP, port: 80}
# The Open Inference Protocol over gRPC, on this port of the Service. The Ingress carries only HTTP.
grpc: {enabled: false, port: 8001}
ingress: {enabled: false, className: "", host: "", tlsSecret: "", annotations: {}}
networkPolicy:
  enabled: false
  from: []                  # peers besides this namespace's pods, such as your ingress controller and Prometheus

# Each pod serves /metrics here without a key. Neither the Service above nor the Ingress carries this port.
metrics: {port: 8002}
monitoring:
  enabled: false            # a ServiceMonitor, alert rules and a dashboard; needs the Prometheus Operator
  labels: {}                # by which your Prometheus selects them, such as `release: kube-prometheus-stack`
  interval: 15s
  p99Seconds: 1             # the latency alert's threshold
