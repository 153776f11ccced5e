PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := pytest -q -n auto --maxprocesses 8 --dist loadfile
SOAKS := mutation $(basename $(notdir $(wildcard tests/soak*.py)))

.PHONY: demo test lint docs bench soak slow slow-optimised minimum

demo: $(INSTALLED)
	$(BIN)/confbound improve thermostat

# XLA reads its flags once, so the tests that are compiled as for a user need processes of their own.
test: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow and not optimised"
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow and optimised" --jax-defaults

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict --quiet

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# The parts run two at a time, and one that fails does not stop the others.
soak: $(INSTALLED)
	$(BIN)/python -m pip install -q -e ".[mjx]"
	$(MAKE) --keep-going --jobs 2 slow slow-optimised $(SOAKS:%=run-%)

slow: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and not optimised"

slow-optimised: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and optimised" --jax-defaults

run-%: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.$*

# Every ">=" in pyproject.toml, as a pin.
minimum:
	$(PYTHON) -m venv build/minimum
	grep -o '[a-z-]*>=[0-9.]*' pyproject.toml | grep '^[a-z]' | sed 's/>=/==/' > build/minimum.txt
	build/minimum/bin/python -m pip install -q -c build/minimum.txt -e ".[mjx,test]"
	OPENBLAS_NUM_THREADS=1 build/minimum/bin/$(PYTEST)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps mdpax
	touch $@
