"""`helm test`: sends each model its own example."""

import json
import os
import sys
from urllib.parse import quote
from urllib.request import Request, urlopen


def call(path, body=None):
    headers = {"Authorization": f"Bearer {os.environ.get('ORTSERVE_API_KEY', '').strip()}"}
    with urlopen(Request(os.environ["URL"] + path, body and json.dumps(body).encode(), headers), timeout=60) as answer:
        return json.load(answer)


names = [model["name"] for model in call("/models")["models"] if model["state"] == "ready"]
for name in names:
    if (example := call(f"/models/{quote(name)}")["example"]) is None:
        sys.exit(f"{name} cannot be tried: its hooks.py has no EXAMPLE")
    answer = call("/predict", {"model": name, "inputs": example})
    print(f"{name}: {json.dumps(answer['predictions'][0])[:200]}")
if not names:
    sys.exit("no model is ready")
