# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TORCHREC := build/torchrec
TORCHAO := build/torchao
DIFFUSERS := build/diffusers
LLAMA_CPP := build/llama-cpp
# For `test-torch`, as in TORCH='torch==2.11.*'. Without a version it is the newest, as users get.
TORCH ?= torch
OTHER := build/other-torch

.PHONY: bench gpu test test-slow test-long test-torch test-torchao test-families check opinfo demo demo-plan pretrained lint format setup

# These start whole jobs, install packages, compile or run real models. With them, `make test` would
# take more than ten minutes.
SLOW := $(addprefix tests/,trainers loops devices clusters ops/test_flex.py ops/test_random_on_a_device.py \
	ops/test_chains.py parallel transformers mesh_slow authors/test_check.py authors/test_tutorial.py \
	authors/test_check_sharders_and_transports.py checkpoint/test_interruptions.py shm/test_jobs.py \
	shm/test_stress.py cli/test_restarts.py cli/test_run.py hosts kit/test_pool.py drift/test_trainer.py \
	tensor/test_compile.py tensor/test_training.py compile packaging/test_ring.py \
	opinfo verify quant planner)
# The widest sweeps among those. CI leaves them out, so that it ends in about an hour on a slow machine.
LONG := $(addprefix tests/mesh_slow/,test_compiling.py test_fully_sharded_models.py \
	test_tokens_in_transformers.py test_view_families.py) tests/planner/test_real_widths.py

test: $(READY)
	$(BIN)/pytest $(addprefix --ignore=,$(SLOW)) $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest $(SLOW) $(addprefix --ignore=,$(LONG)) $(ARGS)

test-long: $(READY)
	$(BIN)/pytest $(LONG) $(ARGS)

# The tests of tensors, ops, sharding, plugins and verify, on another torch than the pinned one.
test-torch:
	test -x $(OTHER)/bin/pip || $(PYTHON) -m venv $(OTHER)
	grep -v '^torch==' constraints.txt >$(OTHER)/constraints.txt
	$(OTHER)/bin/pip install --disable-pip-version-check --quiet --upgrade -c $(OTHER)/constraints.txt \
		'$(TORCH)' -e ".[dev]" -e plugins/transformers
	$(OTHER)/bin/shardplug doctor
	$(OTHER)/bin/pytest $(or $(ARGS),$(addprefix tests/,tensor ops opinfo sharding sharders drift interop \
		plugins verify compile/test_modules.py compile/test_implementations.py \
		test_differentiable.py test_started.py))

test-torchao: $(READY) $(TORCHAO)/.ready
	PYTHONPATH=$(TORCHAO) $(BIN)/pytest tests/quant/test_torchao.py $(ARGS)

# After a change that improves plans, add ARGS="--record tests/planner/families.json".
test-families: $(READY) $(DIFFUSERS)/.ready
	$(BIN)/shardplug run -n 2 -m tests.planner.sweep $(ARGS)
	PYTHONPATH=$(DIFFUSERS) $(BIN)/pytest tests/planner/test_models.py tests/planner/test_real_widths.py

# Our own ops, sharders and transport against torch. It takes minutes, so `make test` leaves it out.
check: $(READY)
	$(BIN)/shardplug check ops $(ARGS)
	for plugin in sharders shm quant recsys transformers; do $(BIN)/shardplug check $$plugin --strict || exit; done
	$(BIN)/shardplug check parallel context data experts fully-sharded --strict
	$(BIN)/pip install -qU --no-deps --no-build-isolation --target $(VENV)/example plugins/example
	PYTHONPATH=$(VENV)/example $(BIN)/shardplug check example --strict
	$(BIN)/pip install -qU --no-deps --no-build-isolation --target $(VENV)/ring plugins/ring
	PYTHONPATH=$(VENV)/ring $(BIN)/shardplug check ring --strict

opinfo: $(READY)
	$(BIN)/python -m tests.opinfo $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.opinfo --mesh)

# The device tests on CUDA and NCCL, and timings beside DTensor. With no card it says so and stops.
gpu: $(READY)
	$(BIN)/python -m tests.devices $(ARGS)

# Add ARGS="--out docs" to refresh the manual's figures.
bench: $(READY) $(TORCHREC)/.ready $(LLAMA_CPP)/.ready
	$(BIN)/pip install --disable-pip-version-check --quiet -c constraints.txt matplotlib
	PYTHONPATH=$(TORCHREC):$(LLAMA_CPP) $(BIN)/python benchmarks/all.py $(ARGS)

demo: $(READY)
	$(BIN)/shardplug generate HuggingFaceTB/SmolLM2-135M-Instruct -n 2 \
		--prompt "What is a tensor? Answer in two sentences." $(ARGS)

# The same model with a plan written by hand, beside the dense model.
demo-plan: $(READY)
	$(BIN)/shardplug run -n 2 examples/generate.py $(ARGS)

# Five pretrained models against dense. It downloads 2 GB, so `make test` leaves it out.
pretrained: $(READY)
	$(BIN)/shardplug run -n 2 -m tests.transformers.pretrained $(ARGS)
	$(BIN)/shardplug run -n 3 -m tests.transformers.pretrained $(ARGS)

# Each peer is in a folder of its own, and without its dependencies, which would bring another torch.
$(TORCHREC)/.ready $(LLAMA_CPP)/.ready: build/%/.ready: benchmarks/%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --disable-pip-version-check --quiet --no-deps --target $(@D) -r $<
	touch $@

# Not in $(VENV), where transformers would import it, and print its warnings, in every program.
$(TORCHAO)/.ready: constraints.txt | $(READY)
	rm -rf $(TORCHAO)
	$(BIN)/pip install --disable-pip-version-check --quiet --no-deps --target $(TORCHAO) -c $< torchao
	touch $@

# Likewise, with the packages that it imports and $(VENV) lacks.
$(DIFFUSERS)/.ready: constraints.txt | $(READY)
	rm -rf $(DIFFUSERS)
	$(BIN)/pip install --disable-pip-version-check --quiet --no-deps --target $(DIFFUSERS) -c $< \
		diffusers pillow requests urllib3 charset-normalizer certifi
	touch $@

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=plugins/example:plugins/ring $(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

setup: $(READY)

# An editable install also compiles the C extension, so it runs again when that changes.
$(READY): pyproject.toml constraints.txt hatch_build.py \
		$(wildcard core/*/*/csrc/* plugins/*/shardplug_*/csrc/* plugins/*/setup.py plugins/*/pyproject.toml)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check --quiet -c constraints.txt -e ".[dev]" -e plugins/recsys \
		-e plugins/transformers -e plugins/lightning -e plugins/quant
	touch $@
