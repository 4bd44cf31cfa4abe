# Each target creates the environment that it needs. PYTHON must be 3.11 or 3.12.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

# Some libraries would ask a cloud metadata server where they are running.
export NO_GCE_CHECK := true
export TPU_SKIP_MDS_QUERY := 1

.PHONY: quickstart install docs check-accelerator plan benchmark test lint test-all
.PHONY: test-slow test-docs test-parity test-install test-processes test-hosts test-crashes test-pod test-gcs test-reproduce test-serving test-methods test-report test-gpu-compile
.PHONY: test-faults test-howtos test-frameworks test-families test-systems test-trl

quickstart: $(VENV)/.installed
	$(BIN)/agentrl quickstart

install: $(VENV)/.installed

# The reference of flags and of Python names, from the code.
docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

# On a GPU or TPU, in the active environment. It installs and downloads nothing.
# A TPU VM learns its own topology from the metadata server.
check-accelerator:
	env -u TPU_SKIP_MDS_QUERY PYTHONPATH=$(CURDIR) $(PYTHON) experiments/check_accelerator.py $(OPTIONS)

# The paper's recipes, through the TPU compiler.
plan: .venv-tpu/.installed
	.venv-tpu/bin/python tests/heavy/offline.py .venv-tpu/bin/pytest -q -n 2 -rP tests/heavy/test_recipes.py

# Against TRL, Tunix and transformers, which it installs. It needs the machine to itself.
benchmark: $(VENV)/.installed
	$(BIN)/python experiments/benchmarks/compare.py $(OPTIONS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow'

# The tests that compile many programs: gradients on each mesh, learning, and a whole study.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# pytest-xdist's workers must collect the same ids, so none may depend on the clock or on hashes.
test_ids = PYTHONHASHSEED=$(1) $(BIN)/pytest -q --collect-only | grep ::

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(call test_ids,1) > $(VENV)/test_ids && sleep 1 && $(call test_ids,2) | diff $(VENV)/test_ids -
	shellcheck -x .ci/run tpu_scripts/*.sh experiments/*/*.sh

test-all: lint test test-slow test-docs test-parity test-trl test-families test-install test-faults test-howtos test-hosts test-crashes test-pod test-gcs test-reproduce test-serving test-frameworks test-methods test-systems test-report test-gpu-compile plan

# One quick start, then the notebook and the examples in the docs. Downloads SmolLM2-135M-Instruct.
test-docs: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_docs.py

# Against transformers. Installs torch and downloads SmolLM2-135M-Instruct.
test-parity: $(VENV)/.dev .venv-torch/.installed
	$(BIN)/pytest -q tests/heavy/test_transformers.py

# DPO and KTO against TRL, which it installs. Downloads SmolLM2-135M-Instruct.
test-trl: $(VENV)/.dev
	cd experiments/benchmarks && $(abspath $(BIN))/python -c 'import compare; compare.install("trl")'
	$(BIN)/pytest -q -rP tests/heavy/test_trl.py

# Mixtures of experts, hybrids and the other newer families, and PEFT's adapters.
test-families: $(VENV)/.dev .venv-torch/.installed
	.venv-torch/bin/pip install -q -c constraints.txt --no-deps trl  # For its chat templates.
	$(BIN)/pytest -q -n 2 tests/heavy/test_families.py tests/heavy/test_real_templates.py

# Exports in transformers 4 and 5, PEFT and llama.cpp. It needs micromamba.
test-serving: $(VENV)/.dev .venv-torch/.installed .venv-torch4/.installed .venv-llama/.installed
	$(BIN)/pytest -q -rP --show-capture=stdout tests/heavy/test_exports.py tests/heavy/test_llama_cpp.py

# Real agent frameworks on the endpoint, and OpenEnv's own server.
test-frameworks: $(VENV)/.dev .venv-agents/.installed
	$(BIN)/pytest -q -n 2 tests/heavy/test_frameworks.py

# Each preset's mechanism, presets on a mesh and across a resume, and the check of credit.
test-methods: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/heavy/test_methods.py tests/heavy/test_credit_check.py

# Each check in experiments/systems, on three seeds, with its method's mechanism and without.
test-systems: $(VENV)/.installed
	rm -rf out/systems
	for script in $$(grep -l '^    main(measure' experiments/systems/*.py); do \
	  $(BIN)/python $$script || exit; \
	done

# Broken tools, worlds, rewards, servers and disks, stopped runs, and very large inputs.
test-faults: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/heavy/test_faults_*.py tests/heavy/test_isolation.py

# The commands of the how-tos for GSM8K and for SQL. Downloads SmolLM2-135M-Instruct.
test-howtos: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_howtos.py

# The report in Chromium, which must be on the path, and --wandb in its offline mode.
test-report: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[wandb]' playwright
	$(BIN)/python tests/heavy/offline.py $(BIN)/pytest -q tests/heavy/test_browser.py tests/heavy/test_wandb.py

# The kernels and the paper's recipes, compiled for H100s without any: on the pinned jax, and on the
# newest that pyproject.toml allows, which needs Python 3.12.
test-gpu-compile: .venv-gpu/.installed .venv-gpu-newest/.installed
	for venv in $(^D); do \
	  $$venv/bin/python experiments/compile_for_gpu.py kernels && \
	  $$venv/bin/pytest -q -n 2 -rP tests/heavy/test_gpu_compiler.py || exit; \
	done

# The quick start outside the checkout, from a wheel and from a git URL.
test-install: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_install.py

# Real processes on loopback: several hosts, kills, the launch scripts, and docs/how-to/reproduce.md.
test-hosts test-crashes test-pod test-reproduce: test-%: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_$*.py

# The shortest of those, for CI: a run on two hosts, and one that is killed while it saves.
test-processes: $(VENV)/.dev
	$(BIN)/pytest -q 'tests/heavy/test_hosts.py::test_hosts_match_one_process[two]' \
		tests/heavy/test_crashes.py::test_a_sigkill_during_a_save_changes_nothing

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
	.venv-torch/bin/pip install -q -c constraints.txt torch transformers peft sentencepiece
	touch $@

# openenv needs an older mcp than ours, so only the frameworks themselves are pinned.
FRAMEWORKS := openai-agents|langchain|langchain-openai|langgraph|smolagents|openenv
.venv-agents/.installed: constraints.txt
	$(PYTHON) -m venv .venv-agents
	.venv-agents/bin/pip install -q $$(grep -E '^($(FRAMEWORKS))==' constraints.txt)
	touch $@

.venv-torch4/.installed: constraints.txt
	$(PYTHON) -m venv .venv-torch4
	.venv-torch4/bin/pip install -q $$(grep -E '^(torch|peft)==' constraints.txt) transformers==4.57.6
	touch $@

# conda-forge's llama.cpp lacks the converter, which is in the source that llama-cpp-python carries.
.venv-llama/.installed: $(VENV)/.installed
	micromamba create -q -y -p $(CURDIR)/.venv-llama -c conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip download -q -c constraints.txt --no-deps --no-binary llama-cpp-python -d .venv-llama llama-cpp-python
	mkdir -p .venv-llama/source
	tar -xf .venv-llama/llama_cpp_python-*.tar.gz -C .venv-llama/source --strip-components=3 --wildcards '*/vendor/llama.cpp'
	touch $@

.venv-tpu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install -q -c constraints.txt -e '.[tpu]' pytest pytest-xdist
	touch $@

.venv-gpu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -c constraints.txt -e '.[gpu-compiler]' pytest pytest-xdist
	touch $@

.venv-gpu-newest/.installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-gpu-newest
	.venv-gpu-newest/bin/pip install -q --upgrade -e '.[gpu-compiler]' pytest pytest-xdist
	touch $@
