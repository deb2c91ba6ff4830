"""Four Ray actors that step their own envs and share one set of statistics.

python experiments/examples/ray_workers.py

Ray asks cloud metadata addresses where it runs. docs/distributed.md says how to keep it to the loopback.
"""

import ray

import envfactory

CONFIG = {"env": "Pendulum-v1", "filters": "mean_std", "rewards": "normalize"}


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, seed):
        self.env = envfactory.make(CONFIG, f"seed={seed}")
        self.env.reset()

    def collect(self, merged):
        self.env.pipeline.merge(merged)
        for _ in range(50):
            if any(self.env.step(self.env.action_space.sample())[2:4]):
                self.env.reset()
        return self.env.pipeline.delta()


ray.init(num_cpus=1, include_dashboard=False)
workers, hub = [Worker.remote(seed) for seed in range(4)], envfactory.make(CONFIG).pipeline
merged = hub.merge()
for _ in range(20):
    merged = hub.merge(*ray.get([worker.collect.remote(merged) for worker in workers]))
print(f"observations seen: {hub.statistics()['filters.mean_std']['count']:.0f}")
