{{- $server := .Values.server -}}
{{- /* `helm upgrade --reuse-values` leaves out the defaults of keys that an older release lacked. */ -}}
{{- $store := .Values.store | default dict -}}
{{- if and .Values.allowControl (not (include "ortserve.hasKey" .)) }}
{{- fail "allowControl needs apiKey.existingSecret or keysFile.existingSecret" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.autoscaling.mode "none" }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  progressDeadlineSeconds: {{ add $server.startupSeconds 600 }}
  strategy: {{ toJson (ternary (pick .Values.strategy "type") .Values.strategy (eq .Values.strategy.type "Recreate")) }}
  selector:
    matchLabels:
      {{- include "ortserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ortserve.labels" . | nindent 8 }}
        {{- range $key, $value := .Values.podLabels }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
      {{- $checksum := ternary dict (dict "checksum/models" (toJson .Values.models | sha256sum)) .Values.watch }}
      annotations: {{ toJson (merge $checksum .Values.podAnnotations) }}
    spec:
      {{- include "ortserve.pod" . | nindent 6 }}
      {{- with include "ortserve.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      # The pause, then the slowest request that the server would still finish, then its own shutdown.
      terminationGracePeriodSeconds: {{ add $server.drainSeconds $server.uploadSeconds (div $server.timeoutMs 1000) 10 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        {{- range .Values.spreadOver }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ortserve.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: ortserve
          {{- include "ortserve.container" . | nindent 10 }}
          args:
            - serve
            {{- if .Values.models }}
            - /config
            {{- end }}
            {{- if or .Values.modelsVolume (not (or .Values.models $store.url)) }}
            - /models
            {{- end }}
            {{- with $store.url }}
            - {{ quote . }}
            {{- end }}
            {{- if .Values.allowControl }}
            - --allow-control
            {{- end }}
            {{- if .Values.watch }}
            - --watch
            {{- end }}
          {{- with $store.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          env:
            - {name: ORTSERVE_HOST, value: "0.0.0.0"}
            - {name: ORTSERVE_PORT, value: "8000"}
            {{- if (.Values.grpc).enabled }}
            - {name: ORTSERVE_GRPC_PORT, value: "8001"}
            {{- end }}
            - {name: ORTSERVE_METRICS_PORT, value: {{ include "ortserve.metricsPort" . | quote }}}
            - {name: ORTSERVE_CACHE_DIR, value: /cache/ortserve}
            - {name: ORTSERVE_LOG_FORMAT, value: {{ quote $server.logFormat }}}
            - {name: ORTSERVE_DRAIN_SECONDS, value: {{ int $server.drainSeconds | quote }}}
            - {name: ORTSERVE_TIMEOUT_MS, value: {{ int $server.timeoutMs | quote }}}
            - {name: ORTSERVE_UPLOAD_SECONDS, value: {{ int $server.uploadSeconds | quote }}}
            {{- with $server.maxQueueSeconds }}
            - {name: ORTSERVE_MAX_QUEUE_SECONDS, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.load }}
            - {name: ORTSERVE_LOAD, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.maxModelMemory }}
            - {name: ORTSERVE_MAX_MODEL_MEMORY, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.idleSeconds }}
            - {name: ORTSERVE_IDLE_SECONDS, value: {{ quote . }}}
            {{- end }}
            {{- if (.Values.keysFile).existingSecret }}
            - {name: ORTSERVE_KEYS_FILE, value: /keys/keys.yaml}
            {{- end }}
            {{- range $key, $value := .Values.device }}
            {{- if $value }}
            - {name: ORTSERVE_{{ upper $key }}, value: {{ quote $value }}}
            {{- end }}
            {{- end }}
            {{- include "ortserve.secretEnv" (list "ORTSERVE_API_KEY" .Values.apiKey) | indent 12 }}
            {{- include "ortserve.secretEnv" (list "HF_TOKEN" .Values.hubToken) | indent 12 }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if (.Values.grpc).enabled }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
            - {name: metrics, containerPort: {{ include "ortserve.metricsPort" . }}}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $server.startupSeconds 2 }}
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            {{- if .Values.models }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if .Values.modelsVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if (.Values.keysFile).existingSecret }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
      volumes:
        - name: cache
          {{- if .Values.cache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.cache.existingClaim }}}
          {{- else }}
          emptyDir: {sizeLimit: {{ .Values.cache.sizeLimit }}}
          {{- end }}
        {{- if .Values.models }}
        - name: config
          configMap:
            name: {{ include "ortserve.name" . }}
            items:
              {{- range $name, $_ := .Values.models }}
              - {key: {{ quote $name }}, path: "{{ $name }}/model.yaml"}
              {{- end }}
        {{- end }}
        {{- if (.Values.keysFile).existingSecret }}
        - {{ include "ortserve.keysVolume" . | fromYaml | toJson }}
        {{- end }}
        {{- with .Values.modelsVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
