"""LitServe: `lit.py TASK HUB_ID BATCH WORKERS THREADS PORT [ONNX_FILE]`. PEER_DEVICE=cuda runs it in FP16."""

import os
import sys

import litserve

task, hub_id, batch, workers, threads, port, *onnx_file = sys.argv[1:]
accelerator = os.environ.get("PEER_DEVICE", "cpu")


class API(litserve.LitAPI):
    def setup(self, device):
        from pipeline import Pipeline  # only the workers need PyTorch

        self.pipeline = Pipeline(task, hub_id, *onnx_file, threads=int(threads), device=device)

    def decode_request(self, request):
        return request["inputs"]

    def predict(self, inputs):
        return self.pipeline(inputs) if isinstance(inputs, list) else self.pipeline([inputs])[0]

    def encode_response(self, output):
        return {"predictions": [output]}


if __name__ == "__main__":
    api = API(max_batch_size=int(batch), batch_timeout=0.002 if int(batch) > 1 else 0)
    server = litserve.LitServer(api, accelerator=accelerator, devices=1, workers_per_device=int(workers), timeout=False)
    fronts = 1 if accelerator == "cpu" else int(workers)
    server.run(
        host="127.0.0.1", port=int(port), num_api_servers=fronts, log_level="warning", generate_client_file=False
    )
