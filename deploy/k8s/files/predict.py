"""`helm test`: sends its own example to each model that is loaded, and to one that is not."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

import yaml

key = os.environ.get("ORTSERVE_API_KEY", "")
if file := os.environ.get("ORTSERVE_KEYS_FILE"):
    callers = yaml.load(Path(file).read_bytes(), yaml.BaseLoader).values()  # a key such as 0123 stays a string
    key = min(callers, key=lambda caller: "models" in caller)["key"]  # if possible, one that may use every model


def call(path, body=None):
    headers = {"Authorization": f"Bearer {key.strip()}"}
    with urlopen(Request(os.environ["URL"] + path, body and json.dumps(body).encode(), headers), timeout=60) as answer:
        return json.load(answer)


models = call("/models")["models"]
# Loading them all could take hours, and would push out those that callers are using.
unloaded = sorted((model for model in models if model["state"] == "unloaded"), key=lambda model: not model["task"])
names = [model["name"] for model in [*(model for model in models if model["state"] == "ready"), *unloaded[:1]]]
for name in names:
    if (example := call(f"/models/{quote(name)}/example")["inputs"]) is None:
        sys.exit(f"{name} cannot be tried: its hooks.py has no EXAMPLE")
    answer = call("/predict", {"model": name, "inputs": example})
    print(f"{name}: {json.dumps(answer['predictions'][0])[:200]}")
if not names:
    sys.exit("no model is ready")
