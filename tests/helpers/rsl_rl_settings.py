"""A tiny PPO that rsl_rl 5 and 6 both take. It logs to TensorBoard's local files."""


def on_policy(actor, critic=None):
    network = {"class_name": "MLPModel", "hidden_dims": [8]}
    return {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "logger": "tensorboard",
        "obs_groups": {"actor": [actor], "critic": [critic or actor]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 2},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
