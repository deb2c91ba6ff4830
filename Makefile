PYTHON ?= python3
BIN := .venv/bin
# Libraries that the tests try us with. Their own requirements are viewers and loggers that no test opens.
PEERS := gymnasium-robotics pyvers rsl-rl-lib rware tensordict torchrl
# The newest Python that all our dependencies have wheels for: a version for uv to find, or a path.
NEWEST_PYTHON ?= 3.14
# The tests that need no trainer and no browser, and what they do need.
CORE_TESTS := -m "not trial" tests/golden tests/compiler tests/cli tests/envs/records/test_record.py $(foreach name, \
	agents boundaries checkpoints config contract copies evaluate faults gymnasium_tools metrics multirun_report \
	pipeline_file properties recorded_data sharing stages stages_of_recipes statistics sweeps user_stages vector \
	workers wrappers yaml_files,$(shell find tests -name test_$(name).py)) \
	$(patsubst %,--deselect 'tests/golden/test_golden.py::test_every_answer_is_the_releases[%', batched_torch functional_torch)
CORE_NEEDS := -e ".[atari,joblib,minari,minigrid,mujoco,multiagent,video]" hypothesis jsonschema psutil pytest-xdist

.PHONY: demo test trials test-lowest test-newest lint docs benchmark

demo: .venv/.base
	$(BIN)/envfactory sweep cartpole_no_velocity

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile -q -m "not trial"

trials: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -q -m trial

# Also checks that the extra rllib resolves. It pins an older Gymnasium, so it is no part of the extra dev.
test-lowest: .venv/.dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip compile -q pyproject.toml --extra rllib > /dev/null
	$(BIN)/uv pip compile -q pyproject.toml --resolution lowest-direct --no-deps > .venv/lowest/bounds.txt
	$(BIN)/uv pip install -q --python .venv/lowest --constraint .venv/lowest/bounds.txt $(CORE_NEEDS)
	.venv/lowest/bin/pytest -n 2 --dist loadfile -q $(CORE_TESTS) tests/config/test_plugin.py

# Without the tests in a host app, since Hydra 1.3's own @hydra.main fails on Python 3.14.
test-newest: .venv/.dev
	$(BIN)/uv venv -q --clear --python $(NEWEST_PYTHON) .venv/newest
	$(BIN)/uv pip install -q --python .venv/newest $(CORE_NEEDS)
	.venv/newest/bin/pytest -n 2 --dist loadfile -q $(CORE_TESTS) -k "not hosts_hydra_app"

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
