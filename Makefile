PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench gpu-test gpu-bench

test: .venv/ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not gpu"

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

demo: .venv/ready
	$(BIN)/python examples/demo.py

bench: .venv/ready
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/compare.py --suite rules libraries modern sparse update precision matrices

# These two install nothing: they run from the source tree, with the machine's own torch and Triton.
gpu-test:
	$(PYTHON) -m pytest -q -m gpu $(foreach name,authors frameworks options sequences timm trainer,--ignore tests/test_$(name).py)

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m stepfuse bench --device cuda --suite rules sparse update precision matrices

.venv/ready: requirements-dev.txt requirements-oracles.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/pip install -q --no-deps -r requirements-oracles.txt
	touch $@
