"""`normalize` with and without the stages of training."""

import numpy as np
import pytest
import torch
from test_recorded_data import cartpole
from tools import assert_same

import envfactory


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_normalize_runs_the_stages_of_training_only_when_told_and_with_new_numbers(zeros):
    stages = "connectors.noise.std=0.01", "rewards.scale={factor:2,when:training}"
    one, same, other = (cartpole(*stages, f"seed={seed}") for seed in (0, 0, 1))
    batch, rewards = zeros((300, 4)), zeros(300) + 1

    def noise(pipeline):
        return np.asarray(pipeline.normalize(batch, training=True))

    assert_same(one.normalize(batch, rewards)[0].tolist(), batch.tolist())
    assert one.normalize(batch, rewards)[1][0] == 1
    first, checkpoint, second = noise(one), one.state_dict(), noise(one)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1 and first.std() == pytest.approx(0.01, 0.1)
    assert (noise(same) == first).all() and (noise(other) != first).all()
    one.load_state_dict(checkpoint)
    assert (noise(one) == second).all()
    one.save("pipeline.safetensors")
    seen, paid = envfactory.Pipeline.load("pipeline.safetensors").normalize(batch, rewards, training=True)
    assert seen.all() and paid[0] == 2


def test_normalize_draws_new_numbers_off_the_host_too(monkeypatch):
    monkeypatch.setattr("envfactory.pipeline.recorded.transitions.lies_on_host", lambda array: False)
    pipeline, batch = cartpole("connectors.noise.std=0.01"), torch.zeros((5, 4))
    assert not pipeline.normalize(batch).any()
    assert (pipeline.normalize(batch, training=True) != pipeline.normalize(batch, training=True)).all()
