PYTHON ?= python3
BIN := .venv/bin
# Libraries that the tests try us with. Their own requirements are viewers and loggers that no test opens.
PEERS := gymnasium-robotics pyvers rsl-rl-lib rware tensordict torchrl

.PHONY: demo test trials lint docs benchmark

demo: .venv/.base
	$(BIN)/envfactory sweep cartpole_no_velocity

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile -q -m "not trial"

trials: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -q -m trial

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python docs/generate.py

benchmark: .venv/.dev
	$(BIN)/python -m experiments.benchmark

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# Torch goes first and pinned, or Stable-Baselines3 would pull the newest build.
.venv/.dev: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps $(PEERS)
	touch $@ .venv/.base
