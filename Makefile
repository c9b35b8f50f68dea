# EXTRA picks the ONNX Runtime wheel. The wheels overwrite each other, so each extra has its own venv.
# `make check-device` takes the one that an NVIDIA GPU needs.
EXTRA ?= $(if $(filter test-webgpu,$(MAKECMDGOALS)),webgpu,$(if $(and $(filter check-device,$(MAKECMDGOALS)),$(shell command -v nvidia-smi)),cuda,openvino))
PYTHON ?= python3
VENV := $(if $(filter openvino,$(EXTRA)),.venv,.venv-$(EXTRA))
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --ignore tests/deploy --ignore tests/vision
# Those that depend most on the release of Python or of ONNX Runtime.
RUNTIME_TESTS := tests/wrapper tests/released $(patsubst %,tests/test_%.py,attention commands devices edge_values gpu_memory \
	http image_task load onnx_files precision rewrites text_tasks tuning workers)

.PHONY: serve test test-workers test-models test-architectures test-runtime test-webgpu test-vision test-deploy soak lint protos bench bench-scenarios check-device loadtest capacity architectures install install-dev

serve: install
	$(BIN)/ortserve serve models $(ARGS)

test: install-dev
	$(PYTEST) -m 'not slow and not large' $(ARGS)

test-workers: install-dev
	TEST_WORKERS=2 $(PYTEST) -m 'server and not slow and not large' $(ARGS)

test-models: install-dev .venv-clients/.installed
	$(PYTEST) -m 'slow and not large' $(ARGS)

test-architectures: install-dev
	$(BIN)/pytest --numprocesses 2 --verbose tests/models/test_architectures.py $(ARGS)

test-runtime: install-dev
	$(PYTEST) -m 'not slow and not large and not webgpu' $(RUNTIME_TESTS) $(ARGS)

test-webgpu: install-dev
	$(PYTEST) -m webgpu $(ARGS)

test-vision: .venv-vision/.installed
	.venv-vision/bin/pytest tests/vision $(ARGS)

test-deploy: install-dev
	$(BIN)/pytest tests/deploy $(ARGS)

soak: install-dev
	SOAK_SECONDS=$${SOAK_SECONDS:-600} $(BIN)/pytest --capture=no tests/test_soak.py

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: install-dev
	cd service/ortserve/protocols/grpc && $(CURDIR)/$(BIN)/python -m grpc_tools.protoc -I . -o inference.binpb inference.proto

bench: install-dev .venv-vision/.installed
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-scenarios: install-dev
	$(BIN)/python -m benchmarks.scenarios $(ARGS)

check-device: install-dev
	$(BIN)/python -m benchmarks.check_device $(ARGS)

loadtest: install-dev
	$(BIN)/locust -f loadtests/locustfile.py --headless --only-summary --users 16 --run-time 30s \
		--html loadtest-report.html $(ARGS)

capacity: install-dev
	$(BIN)/python loadtests/capacity.py $(ARGS)

architectures: install
	$(BIN)/python -m benchmarks.architectures $(ARGS)

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable ".[$(EXTRA)]"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP_INSTALL) --editable ".[$(EXTRA),dev]"
	touch $@

# torchvision does not import beside the CPU build of torch that constraints.txt names, so timm gets its own venv.
.venv-vision/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-vision
	grep -Ev '^(torch==|nvidia-|cuda-)' constraints.txt > .venv-vision/constraints.txt
	.venv-vision/bin/python -m pip install --constraint .venv-vision/constraints.txt --editable ".[openvino,vision,audio]" \
		torch==2.14.1 torchvision==0.29.1 httpx hypothesis pytest pytest-xdist
	touch $@

# KServe's client needs older libraries than ortserve's, and LlamaIndex and LangChain bring many that nothing else should see.
.venv-clients/.installed: Makefile
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/python -m pip install kserve==0.21.0 llama-index-embeddings-text-embeddings-inference==0.6.0 \
		langchain-cohere==0.6.0 langchain-openai==1.8.11
	touch $@
