PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
TRITONS ?= 3.6 3.8 3.9
BIN := .venv/bin

.PHONY: generate test lint compile sanitize benchmark clean

generate: .venv/has-example
	@$(BIN)/python examples/generate.py $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every kernel, for every GPU we name, on each version of Triton. Needs no GPU.
compile: $(TRITONS:%=compile-%)

compile-%: .venv/has-dev
	test -d .venv/triton-$* || $(BIN)/pip install --quiet --no-deps --target .venv/triton-$* 'triton==$*.*'
	env -u TRITON_INTERPRET PYTHONPATH=.venv/triton-$* $(BIN)/python -m tests.compile_kernels

# Without torch's caching allocator, each tensor has bounds of its own for the sanitizer to check.
# API errors are not reported, because Triton 3.8 makes and ignores one as it loads a kernel.
sanitize: .venv/has-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes application-only \
		--report-api-errors no $(BIN)/python -m tests.memcheck

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks.scoreboard $(ARGS)

clean:
	rm -rf .venv build dist kvattn.egg-info

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$*]'
	touch $@
