PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
# Each is a version of Triton and a GPU. `make test` has 3.6-sm_90.
BUILDS ?= 3.8-sm_90 3.9-sm_90 3.6-sm_80 3.8-sm_100 3.9-gfx942
BIN := .venv/bin
# An engine is imported again by each process that it starts, which without bytecode takes minutes.
ENGINE_ENV := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1

.PHONY: generate quick test test-engines test-vllm test-sglang test-transformers lint compile sanitize benchmark clean

generate: .venv/has-example
	@$(BIN)/python examples/generate.py $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# About a minute on two cores: the core's tests on the torch provider, and the broadest few on the Triton kernels too.
QUICK_TESTS := $(wildcard tests/test_*.py) tests/cache tests/calls/test_bad_input.py tests/ops/test_ops.py \
	tests/planning tests/project/test_docs.py tests/project/test_released.py
QUICK_TRITON := every_option_at_once or a_saved_cache

quick: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not checkpoint' \
		-k 'not triton or $(QUICK_TRITON)' $(QUICK_TESTS) $(ARGS)

# The real engines, on a CPU, each in an environment of its own. With --jobs 2 they run side by side.
test-engines: test-vllm test-sglang test-transformers

test-vllm test-sglang: test-%: .venv-%/ready
	$(ENGINE_ENV) .venv-$*/bin/python -m pytest tests/integrations/$* $(ARGS)

# The release that vLLM's environment has, and then the oldest that we claim. `make test` has the newest.
TRANSFORMERS_TESTS := $(addprefix tests/integrations/test_transformers,.py _latent.py _encoders.py)
test-transformers: .venv-vllm/ready .venv-vllm/oldest/ready
	$(ENGINE_ENV) .venv-vllm/bin/python -m pytest $(TRANSFORMERS_TESTS) $(ARGS)
	$(ENGINE_ENV) PYTHONPATH=.venv-vllm/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		.venv-vllm/bin/python -m pytest $(TRANSFORMERS_TESTS) $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every kernel, for every GPU that we name, and for Hopper on every Triton. Needs no GPU.
compile: $(BUILDS:%=compile-%)

.SECONDEXPANSION:
compile-%: .venv/triton-$$(firstword $$(subst -, ,$$*))/ready
	env -u TRITON_INTERPRET PYTHONPATH=$(<D) $(BIN)/python -m tests.compile_kernels $(lastword $(subst -, ,$*))

# Without torch's caching allocator, each tensor has bounds of its own for the sanitizer to check.
# API errors are not reported, because Triton 3.8 makes and ignores one as it loads a kernel.
sanitize: .venv/has-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes application-only \
		--report-api-errors no $(BIN)/python -m tests.memcheck

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks.scoreboard $(ARGS)

clean:
	rm -rf .venv .venv-vllm .venv-sglang build dist kvattn.egg-info

.PRECIOUS: .venv/has-% .venv-%/ready .venv/triton-%/ready
.venv/has-%: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$*]'
	touch $@

.venv/triton-%/ready: | .venv/has-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) 'triton==$*.*'
	touch $@

# Only torch brings its own requirements, which depend on the platform.
.venv-%/ready: pyproject.toml tests/integrations/%/constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $$(grep ^torch tests/integrations/$*/constraints.txt)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement tests/integrations/$*/constraints.txt --editable .
	touch $@

.venv-vllm/oldest/ready: | .venv-vllm/ready
	.venv-vllm/bin/pip install --quiet --no-compile --no-deps --target $(@D) transformers==5.17.0 huggingface_hub==1.33.0
	touch $@
