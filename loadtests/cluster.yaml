apiVersion: apps/v1
kind: Deployment
metadata:
  name: locust-master
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: locust-master}
  template:
    metadata:
      labels: {app.kubernetes.io/name: locust-master}
    spec:
      enableServiceLinks: false  # the Service would set LOCUST_MASTER_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: locust
          image: docker.io/locustio/locust:2.48.0
          args: [--master]
          envFrom: [{configMapRef: {name: locust-settings}}]
          resources: {requests: {cpu: 500m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /tests}]
      volumes: [{name: files, configMap: {name: locust-files}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: locust-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app.kubernetes.io/name: locust-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: locust-worker}
    spec:
      enableServiceLinks: false  # the Service would set LOCUST_MASTER_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: locust
          image: docker.io/locustio/locust:2.48.0
          args: [--worker, --master-host, locust-master]
          envFrom: [{configMapRef: {name: locust-settings}}]
          env:
            - name: ORTSERVE_API_KEY  # with a keys file, the key of one of its callers
              valueFrom: {secretKeyRef: {name: ortserve, key: api-key, optional: true}}
          resources: {requests: {cpu: 500m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /tests}]
      volumes: [{name: files, configMap: {name: locust-files}}]
---
apiVersion: v1
kind: Service
metadata:
  name: locust-master
spec:
  selector: {app.kubernetes.io/name: locust-master}
  ports:
    - {name: web, port: 8089}
    - {name: workers, port: 5557}
