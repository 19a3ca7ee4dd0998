# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint format bench

demo: .venv/demo
	$(BIN)/python examples/photograph.py
	$(BIN)/python examples/diabetes.py
	$(BIN)/python examples/three_models.py

# Idle OpenMP threads would spin on the cores that the other test processes need.
test: .venv/dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# These two variables would hold NumPy, a peer, to a slower kernel.
bench: .venv/bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest bench --benchmark-quiet --benchmark-columns=min,median,rounds $(ARGS)
	$(BIN)/python -m bench.report

# A stamp for each extra of pyproject.toml.
.venv/demo .venv/dev .venv/bench: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(@F)]"
	touch $@
