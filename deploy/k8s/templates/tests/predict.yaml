{{- $readsKeys := and (.Values.keysFile).existingSecret (not .Values.apiKey.existingSecret) -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "ortserve.name" . }}-test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "ortserve.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: predict
      {{- include "ortserve.container" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/predict.py" | toJson }}]
      env:
        - {name: URL, value: "http://{{ include "ortserve.name" . }}:{{ .Values.service.port }}"}
        {{- include "ortserve.secretEnv" (list "ORTSERVE_API_KEY" .Values.apiKey) | indent 8 }}
      {{- if $readsKeys }}
        - {name: ORTSERVE_KEYS_FILE, value: /keys/keys.yaml}
      volumeMounts:
        - {name: keys, mountPath: /keys, readOnly: true}
      {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 256Mi}
  {{- if $readsKeys }}
  volumes:
    - {{ include "ortserve.keysVolume" . | fromYaml | toJson }}
  {{- end }}
