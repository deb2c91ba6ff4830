"""What the Hydra plugin adds to the start of an app that does not use envfactory.

python -m experiments.benchmark.app_start
"""

import resource
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from experiments.benchmark.timing import ROUNDS, Comparison

ROOT = Path(__file__).resolve().parents[2]
APP = "import hydra; hydra.main(version_base='1.3')(lambda cfg: None)()"


def cpu_seconds(path, folder):
    """With -S, Python ignores the editable install, so the plugin is found only if the checkout is on `path`."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-S", "-c", APP], env={"PYTHONPATH": path}, cwd=folder, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def app_start():
    """Ours is with the plugin, and theirs without."""
    packages = sysconfig.get_path("purelib")
    with tempfile.TemporaryDirectory() as folder:
        rounds = [(cpu_seconds(f"{packages}:{ROOT}", folder), cpu_seconds(packages, folder)) for _ in range(ROUNDS)]
    ours, theirs = (sorted(times)[ROUNDS // 2] for times in zip(*rounds, strict=True))
    return Comparison(ours, theirs, [without / with_plugin for with_plugin, without in rounds])


if __name__ == "__main__":
    found = app_start()
    print(f"{found.ours:.3f} s with the plugin and {found.theirs:.3f} s without: {1 / found.ratio - 1:+.1%}")
