"""The manual's examples run, its links lead somewhere, and its derived pages are current."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from tools import ROOT

from envfactory import limits
from envfactory.config.compose import Request
from envfactory.config.load import read_config
from envfactory.config.settings import WarningName
from envfactory.lab.sweeps.preflight import check_sweep
from envfactory.stages import registry
from envfactory.stages.params import choices

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "experiments/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ROOT / "experiments" / "examples"
BRIEFLY = ["steps=64", "evaluation={episodes:1,times:1,max_steps:20}"]


def run_command(cli, line):
    """Runs are cut short, and sweeps are only checked."""
    words = shlex.split(line, comments=True)[1:]
    if words[0] == "train.py":
        subprocess.run([sys.executable, *words], check=True)
        return
    if words[0] == "sweep":
        assert check_sweep(Request.of(*words[1:])).sweep.jobs
        return
    words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
    done = cli(*words, *(BRIEFLY if words[0] == "run" else []))
    assert done.status == 0, f"{line}: {done.err}"
    if target:
        Path(target).write_text(done.out)


def as_case(page):
    with_other_libraries = page.name in ("trainers.md", "simulators.md", "arrays.md")
    trains = "\npython train.py" in page.read_text(encoding="utf-8")
    marks = [pytest.mark.trial] if with_other_libraries or trains else []
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", list(map(as_case, PAGES)))
def test_page(page, cli, monkeypatch):
    monkeypatch.setitem(registry(), "reward", dict(registry()["reward"]))  # CONTRIBUTING.md registers a stage
    Path("experiments").symlink_to(ROOT / "experiments")
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if named := re.match(r"# (\S+\.(yaml|yml|py))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
            is_ours = named[2] != "py" and not named[1].startswith(("ppo.yml", "tuned.yaml", "conf/"))
            assert not is_ours or read_config(named[1]).env
        elif language == "python":
            Path("example.py").write_text(code)
            names = runpy.run_path("example.py", names, "__main__")
        for line in re.findall(r"(?m)^(?:envfactory|python train.py) .*", code) if language == "bash" else ():
            run_command(cli, line)
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_derived_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_every_warning_and_limit_is_in_the_manual():
    assert re.findall(r"(?m)^\| `(\w+)`", (ROOT / "docs/warnings.md").read_text()) == choices(WarningName)
    stated = (ROOT / "docs/configuration.md").read_text().partition("## Limits")[2]
    units = {"FILE_BYTES": 2**10, "STACK_BYTES": 2**30}
    for name in filter(str.isupper, vars(limits)):
        assert f"{getattr(limits, name) // units.get(name, 1):,}" in stated


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments", "printed"),
    [
        ("cleanrl_style.py", ["steps=2000"], "mean return"),
        ("sb3_ppo.py", ["steps=1"], "return when deployed: -"),
        ("minari_dataset.py", [], "episode 9: observations"),
    ],
)
def test_example(name, arguments, printed, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", ".")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name))
    assert printed in capsys.readouterr().out
