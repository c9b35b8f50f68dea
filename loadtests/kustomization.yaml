# kubectl apply -k loadtests: a locust master and its workers. See docs/load-testing.md.
resources: [cluster.yaml]
configMapGenerator:
  - name: locust-files
    files: [locustfile.py, traffic.py]
  - name: locust-settings
    literals: ["LOCUST_HOST=http://ortserve", "LOCUST_LOCUSTFILE=/tests/locustfile.py"]
