MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
PYTHON ?= python3
# `cpu` or `vllm`. An environment keeps the lock that it was last built from.
LOCK ?= $(if $(wildcard .venv/installed-vllm),vllm,cpu)

EXTRAS_cpu := dev
EXTRAS_vllm := dev,vllm
INSTALLED := .venv/installed-$(LOCK)
CLUSTER_TESTS := $(addprefix tests/graph/,test_cluster.py test_routing.py test_lifecycle.py test_chaos.py)

.PHONY: serve test test-cluster install lint test-clients conformance chaos test-vllm lock

serve: $(INSTALLED)
	@exec .venv/bin/baton serve '$(MODEL)' --port '$(PORT)' $(ARGS)

test: $(INSTALLED)
	.venv/bin/pytest $(addprefix --ignore=,$(CLUSTER_TESTS)) $(ARGS)

# Scaling on two nodes, routing among replicas, starting and stopping, and short forms of `make chaos`.
test-cluster: $(INSTALLED)
	.venv/bin/pytest $(CLUSTER_TESTS) $(ARGS)

install: $(INSTALLED)

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Real agents against the real graph. Needs Linux and Node.js.
test-clients: $(INSTALLED) .clients/installed
	tests/clients/offline .venv/bin/pytest tests/clients/test_agents.py $(ARGS)

# llmprobe against real weights. It takes half an hour on two cores, so CI leaves it out.
conformance: $(INSTALLED) .clients/installed
	tests/clients/offline .venv/bin/pytest --capture=no tests/clients/test_llmprobe.py $(ARGS)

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

# The engines' contract, and the graph, on vLLM. Needs a GPU.
test-vllm:
	$(MAKE) install LOCK=vllm
	.venv/bin/pytest --vllm -m vllm $(ARGS)

$(INSTALLED): pyproject.toml requirements/$(LOCK).txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("Baton needs Python 3.11 to 3.13. Name one with PYTHON=.")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --constraint requirements/$(LOCK).txt --editable '.[$(EXTRAS_$(LOCK))]'
	rm -f .venv/installed-*
	touch $@

# Needs uv. vLLM pins a torch of its own, hence two locks.
COMPILE := uv pip compile --quiet pyproject.toml --extra dev --python-version 3.11 --no-annotate --custom-compile-command 'make lock'
lock:
	echo 'torch==2.13.0' | $(COMPILE) --universal --constraint /dev/stdin --output-file requirements/cpu.txt
	$(COMPILE) --extra vllm --python-platform x86_64-manylinux_2_35 --output-file requirements/vllm.txt
