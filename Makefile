# Each target creates the environment that it needs. PYTHON must be 3.11 or 3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Some libraries would ask a cloud metadata server where they are running.
export NO_GCE_CHECK := true
export TPU_SKIP_MDS_QUERY := 1

.PHONY: quickstart install check-accelerator plan benchmark test lint test-all
.PHONY: test-docs test-parity test-install test-hosts test-crashes test-pod test-gcs test-reproduce

quickstart: $(VENV)/.installed
	$(BIN)/agentrl quickstart

install: $(VENV)/.installed

# On a GPU or TPU, in the active environment. It installs and downloads nothing.
# A TPU VM learns its own topology from the metadata server.
check-accelerator:
	env -u TPU_SKIP_MDS_QUERY PYTHONPATH=. $(PYTHON) experiments/check_accelerator.py

# The paper's recipes, through the TPU compiler.
plan: .venv-tpu/.installed
	.venv-tpu/bin/python tests/heavy/offline.py .venv-tpu/bin/pytest -q -n 2 -rP tests/heavy/test_recipes.py

# Against TRL, Tunix and transformers, which it installs. It needs the machine to itself.
benchmark: $(VENV)/.installed
	$(BIN)/python experiments/benchmarks/compare.py $(OPTIONS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck -x .ci/run tpu_scripts/*.sh

test-all: lint test test-docs test-parity test-install test-hosts test-crashes test-pod test-gcs test-reproduce plan

# One quick start, then the examples in the docs. Downloads SmolLM2-135M-Instruct.
test-docs: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_docs.py

# Against transformers. Installs torch and downloads SmolLM2-135M-Instruct.
test-parity: $(VENV)/.dev .venv-torch/.installed
	$(BIN)/pytest -q tests/heavy/test_transformers.py

# The quick start outside the checkout, from a wheel and from a git URL.
test-install: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_install.py

# Real processes on loopback: several hosts, kills, the launch scripts, and docs/reproduce.md.
test-hosts test-crashes test-pod test-reproduce: test-%: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_$*.py

test-gcs: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[gcs]'
	$(BIN)/python tests/heavy/offline.py $(BIN)/pytest -q tests/heavy/test_gcs.py

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or 3.12 is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.venv-torch/.installed: constraints.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install -q -c constraints.txt torch transformers
	touch $@

.venv-tpu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install -q -c constraints.txt -e '.[tpu]' pytest pytest-xdist
	touch $@
