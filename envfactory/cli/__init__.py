"""The `envfactory` command. Each sub-command is a module, imported only when it is used."""

import argparse
import contextlib
import importlib
import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from envfactory.errors import ConfigError, DataError, WorkerError, suggest

COMMANDS = {
    "run": "train a learner, or act at random, and report raw returns",
    "sweep": "run every variant, and say which trains best",
    "evaluate": "score a finished run's policy again",
    "export": "write a saved pipeline, and a run's policy, as ONNX graphs",
    "explain": "show what each stage does, for a config or a saved pipeline",
    "list": "show the experiments, the options and the stages",
    "report": "rank the variants of a sweep, or of your own multirun",
    "import": "translate another tool's config",
}
_CFG_PARTS = ("job", "hydra", "all")
_EXAMPLES = """examples:
  envfactory explain mujoco env=Hopper-v5
  envfactory run env=CartPole-v1 filters.mean_std={} learner=ars steps=50000
  envfactory sweep cartpole_no_velocity connectors.frame_stack.size=1,4 seed=0,1,2

tab completion:
  eval "$(envfactory -sc install=bash)"
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="envfactory",
        description="Hydra YAML in, preprocessed Gymnasium and PettingZoo environments out.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-sc", "--shell-completion", metavar="install=SHELL", help="for bash, zsh or fish")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    sub = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    for name in ("run", "sweep", "explain"):
        text = "an experiment name or a YAML path, if any, then overrides such as env=Hopper-v5"
        sub[name].add_argument("arguments", nargs="*", metavar="EXPERIMENT | KEY=VALUE", help=text)
        text = "also look here for experiments and options; may be repeated"
        sub[name].add_argument("-cd", "--config-dir", action="append", metavar="DIR", help=text)
        text = "print the config and run nothing: ours (job, the default), Hydra's, or both"
        sub[name].add_argument("-c", "--cfg", choices=_CFG_PARTS, help=text)
    sub["evaluate"].add_argument("directory", metavar="RUN_DIR", help="a run's directory, or a job's in a sweep")
    sub["evaluate"].add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="overrides, such as seed=1")
    sub["export"].add_argument("source", metavar="FILE | RUN_DIR", help="a pipeline file, or a finished run")
    sub["export"].add_argument("folder", metavar="FOLDER", help="where to write the graphs")
    sub["export"].add_argument("--agent", metavar="A", help="whose stages, in a multi-agent env")
    sub["export"].add_argument("--policy", metavar="P", help="an ONNX file, to write controller.onnx with")
    sub["export"].add_argument("--float32", action="store_true", help="use no other float than float32 in the graphs")
    sub["export"].add_argument("--trust", action="store_true", help="import the stages that the file names")
    sub["sweep"].add_argument("--job-timeout", type=_seconds, metavar="SECONDS", help="stop a job that takes longer")
    sub["sweep"].add_argument("--resume", metavar="DIR", help="finish the sweep in this directory")
    sub["list"].add_argument("--schema", action="store_true", help="print the JSON Schema of experiment files")
    sub["report"].add_argument("directory", metavar="DIR", help="a sweep's directory, or a multirun's")
    for name in ("report", "sweep"):
        text = "rank on return, length, a declared metric or a key of the last info; with -M, lower is better"
        sub[name].add_argument("--metric", metavar="M", default="return", help=text)
        sub[name].add_argument("--group", metavar="G", help="score only this group of agents, or this agent")
        text = "rank on the end of the learning curve (the default), or on the area under it"
        sub[name].add_argument("--over", choices=("end", "training"), default="end", help=text)
    tools = sub["import"].add_subparsers(dest="tool", metavar="TOOL", required=True)
    sub["zoo"] = tools.add_parser("zoo", help="an rl-baselines3-zoo hyperparameter file")
    sub["rllib"] = tools.add_parser("rllib", help="an RLlib config or tuned example, in YAML or JSON")
    for name in ("zoo", "rllib"):
        sub[name].add_argument("file", metavar="FILE")
    sub["zoo"].add_argument("env", metavar="ENV_ID")
    for one in (parser, *sub.values()):
        one.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document")
    return parser


def _read(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        raise ConfigError(f"{words[0]} is not a command. {suggest(words[0], COMMANDS)}")
    # A bare --cfg must not take the experiment after it for its value.
    words = [
        "--cfg=job" if word in ("-c", "--cfg") and following not in _CFG_PARTS else word
        for word, following in itertools.pairwise([*words, ""])
    ]
    if "--metric" in words[:-1] and not words[(at := words.index("--metric")) + 1].startswith("--"):
        words[at : at + 2] = [f"--metric={words[at + 1]}"]  # or -cost would be taken for a flag
    options, rest = parser.parse_known_args(words)  # overrides may stand on both sides of a flag
    if {"-m", "--multirun"} & set(rest):
        raise ConfigError("a multirun is `envfactory sweep`, with no -m.")
    if strays := [word for word in rest if word.startswith("-") or "arguments" not in options]:
        raise ConfigError(f"{strays[0]} is not an argument here. Settings are written key=value; see --help.")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    if folders := getattr(options, "config_dir", None):
        options.arguments.append(importlib.import_module("envfactory.config.overrides").search_path_override(folders))
    return options


@contextlib.contextmanager
def _only_ours_on_stdout() -> Iterator[None]:
    """Simulators print banners, from Python and from C."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _dispatch(words: Sequence[str]) -> int:
    options = _read(parser := _parser(), words)
    if options.shell_completion:
        importlib.import_module("envfactory.cli.completion").complete(options.shell_completion)
        return 0
    if options.command is None:
        parser.print_help()
        return 0
    # Last, so that `_target_` finds a module here and it hides no installed one.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = "show_config" if getattr(options, "cfg", None) else f"{options.command}_command"
    try:
        with _only_ours_on_stdout():
            output = importlib.import_module(f"envfactory.cli.{module}").execute(options)
    except SystemExit as error:  # whose status may be 0
        raise RuntimeError(f"an env or a learner called sys.exit({error.code!r}) before the work was done") from error
    with contextlib.suppress(BrokenPipeError):  # piped into `head`
        if "json" in options:
            output.show_json()
        else:
            output.show()
    return output.status


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except ConnectionError as error:  # a simulator's pipe or socket, and no mistake of the user's
        print(f"error: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except (ConfigError, DataError, WorkerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, DataError | WorkerError) else 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
