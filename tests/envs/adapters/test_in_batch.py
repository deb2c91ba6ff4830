"""What the adapters on a batched simulator share."""

import os
import subprocess
import sys

import pytest

ON_THE_SECOND_CPU = """
import envfactory, jax
envs = envfactory.make("env=gymnax/CartPole-v1", "num_envs=2", "device=cpu:1", "filters=mean_std")
given = envs.reset(), envs.step(envs.action_space.sample())
assert {leaf.device for leaf in jax.tree.leaves(given)} == {jax.devices()[1]}
"""


@pytest.mark.trial
def test_a_jax_simulator_answers_on_its_own_device():
    two_cpus = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_CPU], env=two_cpus, check=True)
