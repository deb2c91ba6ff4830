PYTHON ?= python3
BIN := .venv/bin
# Libraries that the tests try us with. Their own requirements are viewers and loggers that no test opens.
PEERS := chex gym gym-notices gymnasium-robotics gymnax jaxmarl jaxtyping mo-gymnasium pyvers rsl-rl-lib rware seaborn \
	skrl tensordict toolz torchrl vmas wadler-lindig
# Those that need an older MuJoCo than the others, and ManiSkill, which shares much with them. mjlab pins its rsl_rl.
MUJOCO311_PEERS := 'mujoco~=3.11.0' \
	brax playground jaxopt ml-collections 'mujoco-mjx~=3.11.0' \
	mjlab 'mujoco-warp~=3.11.0' warp-lang tyro docstring-parser typeguard trimesh viser mjviser mediapy msgspec zstandard \
	ipython traitlets stack-data executing asttokens pure-eval rsl-rl-lib==5.4.2 wandb xxhash \
	opentelemetry-exporter-otlp-proto-common \
	mani-skill sapien dacite tabulate transforms3d pytorch_kinematics==0.7.6 arm-pytorch-utilities pytorch-seed defusedxml \
	'huggingface_hub<1'
# The newest Python that all our dependencies have wheels for: a version for uv to find, or a path.
NEWEST_PYTHON ?= 3.14
# The tests that need no trainer and no browser, and what they do need.
CORE_TESTS := -m "not trial" tests/golden tests/compiler tests/cli tests/envs/records/test_record.py $(foreach name, \
	agents boundaries checkpoints config contract copies declared_metrics evaluate faults gymnasium_tools metrics \
	multirun_report pipeline_file properties recorded_data sharing stacked stages stages_of_recipes statistics sweeps \
	update user_stages vector workers wrappers yaml_files,$(shell find tests -name test_$(name).py)) \
	$(patsubst %,--deselect 'tests/golden/test_golden.py::test_every_answer_is_the_releases[%', batched_torch functional_torch)
CORE_NEEDS := -e ".[atari,joblib,minari,minigrid,mujoco,multiagent,video]" hypothesis jsonschema psutil pytest-xdist

.PHONY: demo test trials trials-mujoco311 test-lowest test-newest lint docs benchmark

demo: .venv/.base
	$(BIN)/envfactory sweep cartpole_no_velocity

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile -q -m "not trial"

trials: .venv/.dev .venv/.robot
	$(BIN)/pytest -n 2 --dist loadfile -q -m trial

# mjlab imports wandb. Warp keeps the kernels that it compiles.
trials-mujoco311: .venv/.mujoco311
	WANDB_MODE=disabled WANDB_ERROR_REPORTING=false WARP_CACHE_PATH=$(CURDIR)/.venv/warp \
		.venv/mujoco311/bin/python -m pytest -n 2 --dist loadfile -q tests/mujoco311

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

# It sees all of the main virtualenv's packages, behind its own.
.venv/.mujoco311: .venv/.dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/mujoco311
	$(BIN)/uv pip install -q --python .venv/mujoco311 --no-deps $(MUJOCO311_PEERS)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo .venv/mujoco311/lib/*/site-packages)/main.pth"
	touch $@

# What a robot has: the oldest onnxruntime that the manual allows. That has no wheels past Python 3.11, where its trials
# are skipped.
.venv/.robot: .venv/.dev docs/deployment.md
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/robot
	-$(BIN)/uv pip install -q --python .venv/robot gymnasium 'numpy<2' \
		onnxruntime==$$(sed -n 's/.*need onnxruntime \([0-9.]*\) or later.*/\1/p' docs/deployment.md)
	touch $@
