"""Files as people save them give the clean file's result, or a message that names the cause."""

import re
import resource
import subprocess
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tools import ENVFACTORY

from envfactory import ConfigError, load_config

CLEAN = """# café
defaults:
  - rewards: clip
env: CartPole-v1
num_envs: 4
connectors:
  frame_stack:
    size: 3
    padding: zero
filters:
  mean_std: {clip: 0.5, center: false, epsilon: 0.000001}
"""
FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows line ends": CLEAN.replace("\n", "\r\n").encode(),
    "document markers": f"---\n# @package _global_\n{CLEAN}...\n".encode(),
    "upper-case keys": re.sub(r"\w+(?=:)", lambda key: key[0].upper(), CLEAN).encode(),
    "upper-case values": CLEAN.replace("zero", "Zero").replace("false", "FALSE").replace(": clip", ": Clip").encode(),
    "quoted values": re.sub(r"(?<=: )([\d.]+|false)", r'"\1"', CLEAN).encode(),
    "other spellings of numbers": CLEAN.replace("0.000001", "1e-6").replace("0.5", ".5").replace("3", "03").encode(),
    "empty stacks": (CLEAN + "wrappers:\nactions: []\nenv_kwargs:\nrestore:\n").encode(),
    "hydra's spelling": CLEAN.replace("rewards: clip", "override /rewards: clip").encode(),
}


def loaded(content, name="my.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    return OmegaConf.to_yaml(load_config(name))


@pytest.mark.parametrize("form", FORMS)
def test_the_form_changes_nothing(form):
    assert loaded(FORMS[form]) == loaded(CLEAN.encode())


@pytest.mark.parametrize("name", ["my.yml", "MY.YAML", "Mes expériences [v2], lr=3/é ${x}.yaml", "env/no_suffix"])
def test_the_name_changes_nothing(name):
    assert loaded(CLEAN.encode(), name) == loaded(CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("latin-1"), r"my\.yaml, line 1.*UTF-8"),
        (CLEAN.replace("    size", "\tsize").encode(), r"my\.yaml, line 8.*tabs"),
        (CLEAN.replace("epsilon: 0.000001}", "epsilon: 1").encode(), r"my\.yaml, line 12.*line 11"),
        ((CLEAN + "num_envs: 8\n").encode(), r"line 12.*num_envs is repeated from line 5"),
        ((CLEAN + "Num_Envs: 8\n").encode(), "twice"),
        (CLEAN.replace("size: 3", "size:\u00a03").encode(), "line 8.*no-break spaces"),
        (CLEAN.replace("  frame_stack", "\u00a0\u00a0frame_stack").encode(), "line 7.*no-break spaces"),
        (CLEAN.replace("size: 3", "size:").encode(), r"frame_stack\.size is empty"),
        (CLEAN.replace("clip: 0.5", "clip:").encode(), r"mean_std\.clip is empty"),
        (CLEAN.replace("clip: 0.5", "clip:0.5").encode(), "space after the colon"),
        (CLEAN.replace("clip: 0.5", "clip: 0,5").encode(), r"mean_std\.5"),
        (b"env: CartPole-v1\nconnectors:\n  flatten:\n", r"flatten: \{\}"),
        ((CLEAN + "---\n" + CLEAN).encode(), "2 YAML documents"),
        (b"- env: CartPole-v1\n", "must be a mapping"),
        (b"env: !!python/object/apply:os.getcwd []\n", r"my\.yaml, line 1"),
        (b"a: " + b"[" * 5000, "nesting"),
        (b"#" * 300_000, "256 KiB"),
        (b"defaults: [my]\n", "neither a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_broken_file_is_refused(content, message):
    with pytest.raises(ConfigError, match=message):
        loaded(content)


ALIASES = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 7)
)
REFERENCES = "env_kwargs:\n  a0: x\n" + "".join(f"  a{n}: {f'${{.a{n - 1}}}' * 9}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (["run", "aliases.yaml"], "aliases expanded"),
        (["run", "references.yaml"], "interpolations"),
        (["run", "env=CartPole-v1", "connectors.frame_stack.size=1000000000"], "past the limit"),
        (["run", "env=CartPole-v1", "connectors.frame_stack.size=100000", "num_envs=60000"], "GiB"),
        (["sweep", "env=CartPole-v1", "seed=range(1000000000)"], "10,000 jobs"),
    ],
)
def test_input_past_a_limit_is_refused_within_a_memory_cap(arguments, limit):
    Path("aliases.yaml").write_text(ALIASES)
    Path("references.yaml").write_text(REFERENCES)
    done = subprocess.run(
        [*ENVFACTORY, *arguments],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
    )
    assert (done.returncode, limit in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
