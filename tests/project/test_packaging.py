import json
import os
import shutil
import subprocess
import sys
import zipfile

from tools import ROOT, python

RUN = """
import sys
import envfactory.cli
assert envfactory.__file__.startswith(sys.argv[1])
import hydra
with hydra.initialize(version_base="1.3"):
    assert hydra.compose(overrides=["+envfactory=mujoco"]).envfactory.filters.mean_std.clip == 10
assert sys.modules["hydra_plugins.envfactory_plugin"].__file__.startswith(sys.argv[1])
sys.exit(envfactory.cli.main(["sweep", "--json", "--resume", "old"]) or envfactory.cli.main(sys.argv[2:]))
"""


def test_a_wheel_has_the_experiments_the_plugin_the_template_and_the_compilers_runtime(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    shutil.copytree(ROOT / "tests/fixtures/version_1/sweep", "old")
    run = "run", "cartpole_no_velocity", "steps=99", "hydra.run.dir=out"
    python(RUN, site, *run, env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads((tmp_path / "out/result.json").read_text())["status"] == "ok"
    assert (tmp_path / "old/report.html").exists()
