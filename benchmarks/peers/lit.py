"""LitServe: `lit.py TASK HUB_ID BATCH WORKERS THREADS PORT [ONNX_FILE]`."""

import sys

import litserve

task, hub_id, batch, workers, threads, port, *onnx_file = sys.argv[1:]


class API(litserve.LitAPI):
    def setup(self, device):
        from pipeline import Pipeline  # only the workers need PyTorch

        self.pipeline = Pipeline(task, hub_id, *onnx_file, threads=int(threads))

    def decode_request(self, request):
        return request["inputs"]

    def predict(self, inputs):
        return self.pipeline(inputs) if isinstance(inputs, list) else self.pipeline([inputs])[0]

    def encode_response(self, output):
        return {"predictions": [output]}


if __name__ == "__main__":
    api = API(max_batch_size=int(batch), batch_timeout=0.002 if int(batch) > 1 else 0)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=int(workers), timeout=False)
    server.run(host="127.0.0.1", port=int(port), num_api_servers=1, log_level="warning", generate_client_file=False)
