MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
PYTHON ?= python3
# `cpu` or `vllm`. An environment keeps the lock that it was last built from.
LOCK ?= $(if $(wildcard .venv/installed-vllm),vllm,cpu)

EXTRAS_cpu := dev
EXTRAS_vllm := dev,vllm
INSTALLED := .venv/installed-$(LOCK)
CHECK_PYTHON = $(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("Baton needs Python 3.11 to 3.13. Name one with PYTHON=.")'
SIMULATED := .venv-simulated
GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m 1 -o '^GPU')
VLLM_BIN := $(if $(GPU),.venv,$(SIMULATED))/bin
ON_SIMULATED_GPU := SIMULATED_GPU='{}' RAY_OVERRIDE_RESOURCES='{"GPU": 1}'
CLUSTER_TESTS := $(addprefix tests/graph/,test_cluster.py test_routing.py test_lifecycle.py test_chaos.py test_sharing.py test_examples.py)

.PHONY: serve test test-cluster install install-simulated lint test-clients conformance chaos lock
.PHONY: test-vllm test-kubernetes test-locks

serve: $(INSTALLED)
	@exec .venv/bin/baton serve '$(MODEL)' --port '$(PORT)' $(ARGS)

test: $(INSTALLED)
	.venv/bin/pytest --numprocesses 2 --dist loadgroup $(addprefix --ignore=,$(CLUSTER_TESTS) tests/kubernetes tests/locks) $(ARGS)

# Scaling on two nodes, routing among replicas, starting and stopping, and short forms of `make chaos`.
test-cluster: $(INSTALLED)
	.venv/bin/pytest $(CLUSTER_TESTS) $(ARGS)

# The manifests, on a real API server. Needs kube-apiserver, kubectl and etcd.
test-kubernetes: $(INSTALLED)
	.venv/bin/pytest tests/kubernetes $(ARGS)

# Each lock on each supported Python. Needs the package index.
test-locks: $(INSTALLED)
	.venv/bin/pytest tests/locks $(ARGS)

install: $(INSTALLED)

install-simulated: $(SIMULATED)/installed

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

# Real agents against the real graph, on the replay engine and then on vLLM, whose small models have no vision. Needs Linux and Node.js.
test-clients: $(INSTALLED) $(SIMULATED)/installed .clients/installed
	tests/clients/offline .venv/bin/pytest -m 'not vllm' tests/clients/test_agents.py $(ARGS)
	$(ON_SIMULATED_GPU) tests/clients/offline $(SIMULATED)/bin/pytest --vllm -m vllm tests/clients/test_agents.py -k '(codex or claude) and not long_session and not picture' $(ARGS)

# llmprobe against real weights. It takes half an hour on two cores, so CI leaves it out.
conformance: $(INSTALLED) .clients/installed
	tests/clients/offline .venv/bin/pytest --capture=no -m 'not vllm' tests/clients/test_llmprobe.py $(ARGS)

# Faults on the real graph, and two fuzzers. It takes half an hour on two cores.
chaos: $(INSTALLED) .clients/fuzz/installed
	.venv/bin/python -m tests.chaos $(ARGS)

.clients/fuzz/installed:
	$(PYTHON) -m venv .clients/fuzz
	.clients/fuzz/bin/pip install --quiet 'schemathesis>=4,<5'
	.venv/bin/pip install --quiet --target .clients/fuzz/atheris 'atheris>=3,<4'
	touch $@

# The frameworks pin SDKs of their own, so they get an environment of their own.
.clients/installed: tests/clients/package.json tests/clients/requirements.txt
	$(PYTHON) -m venv .clients/venv
	.clients/venv/bin/pip install --quiet --requirement tests/clients/requirements.txt
	cp tests/clients/package.json .clients/
	npm install --prefix .clients --no-audit --no-fund
	touch $@

# The adapter's types against vLLM's, then all tests that start it: on the GPU, or without one on the simulated GPU.
test-vllm:
	$(MAKE) $(if $(GPU),install LOCK=vllm,install-simulated)
	$(VLLM_BIN)/mypy --cache-dir .mypy_cache/vllm -p deployments -p serve_app -p simulated_gpu
	$(if $(GPU),,$(ON_SIMULATED_GPU)) $(VLLM_BIN)/pytest --vllm -m vllm $(ARGS)

$(INSTALLED): pyproject.toml requirements/$(LOCK).txt
	@$(CHECK_PYTHON)
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --constraint requirements/$(LOCK).txt --editable '.[$(EXTRAS_$(LOCK))]'
	rm -f .venv/installed-*
	touch $@

# The lock leaves out what needs a GPU, so pip may not resolve it. Only torch brings what it needs itself.
$(SIMULATED)/installed: pyproject.toml requirements/simulated.txt tools/simulated-gpu/pyproject.toml
	@$(CHECK_PYTHON)
	test -x $(SIMULATED)/bin/pip || $(PYTHON) -m venv $(SIMULATED)
	$(SIMULATED)/bin/pip install --quiet --no-compile --constraint requirements/cpu.txt torch
	$(SIMULATED)/bin/pip install --quiet --no-compile --no-deps --requirement requirements/simulated.txt
	$(SIMULATED)/bin/pip install --quiet --no-deps --editable . --editable tools/simulated-gpu
	touch $@

# It cannot wait for `install`, which fails while a lock does not fit pyproject.toml.
lock:
	test -x .venv/bin/uv || { $(PYTHON) -m venv .venv && .venv/bin/pip install --constraint requirements/cpu.txt uv; }
	PATH="$$PWD/.venv/bin:$$PATH" requirements/lock $(ARGS)
