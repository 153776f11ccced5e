PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test lint docs bench soak minimum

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

soak: $(INSTALLED)
	$(BIN)/python -m pip install -q -e ".[mjx]"
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and not optimised"
	OPENBLAS_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and optimised" --jax-defaults
	$(BIN)/python -m tests.mutation
	$(BIN)/python -m tests.soak
	$(BIN)/python -m tests.soak_average
	$(BIN)/python -m tests.soak_robust
	$(BIN)/python -m tests.soak_logs
	$(BIN)/python -m tests.soak_offpolicy
	$(BIN)/python -m tests.soak_steps
	$(BIN)/python -m tests.soak_function
	$(BIN)/python -m tests.soak_parametric
	$(BIN)/python -m tests.soak_trials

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
