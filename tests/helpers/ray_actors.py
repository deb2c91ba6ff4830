"""Run by test_sharing.py, inside a network that has only the loopback."""

import runpy

import ray
from test_sharing import CONFIG, Worker, assert_one_pass
from tools import ROOT

import envfactory


@ray.remote(num_cpus=0)
class Actor(Worker):
    def merge(self, merged):
        self.pipeline.merge(merged)

    def data(self):
        return self.seen

    def check(self, seen):
        assert_one_pass(self.pipeline, seen)


def share(hub, actors):
    merged = hub.merge(*ray.get([actor.work.remote() for actor in actors]))
    ray.get([actor.merge.remote(merged) for actor in actors])


def everything(actors):
    return [one for seen in ray.get([actor.data.remote() for actor in actors]) for one in seen]


runpy.run_path(ROOT / "experiments/examples/ray_workers.py")  # starts the cluster, which is slow, for both
hub, actors = envfactory.make(*CONFIG).pipeline, [Actor.remote(seed) for seed in range(4)]
for _ in range(20):
    share(hub, actors)
before = everything(actors)
ray.get([actor.check.remote(before) for actor in actors])

victim, *survivors = actors
handed_over = everything([victim])
ray.get(victim.work.remote())
ray.kill(victim)
share(hub, survivors)
after = handed_over + everything(survivors)
ray.get([actor.check.remote(after) for actor in survivors])
ray.shutdown()
print(len(before), len(after))
