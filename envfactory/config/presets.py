"""The options that ship in `conf/`. Light enough for `envfactory list`, and for any Hydra app's `--help`."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries a copy inside the package. A checkout has the original beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SUFFIXES = (".yaml", ".yml")

PLUGIN = "envfactory"  # the Hydra group of experiments in a user's app
BASE = "base"  # the experiment with no env and no stages
OF_EXPERIMENT = "from_"  # starts the name of an option that is an experiment's own stack


def options(group: str, folder: Path = CONF) -> dict[str, Path]:
    return {path.stem: path for path in sorted((folder / group).glob("*")) if path.suffix.lower() in SUFFIXES}


def summary(path: Path) -> str:
    """Each of our files says what it is on its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def plugin_groups() -> list[str]:
    return [path.name for path in CONF.iterdir() if path.is_dir() and path.name != "experiment"]


def plugin_options(group: str, unlisted: bool) -> list[str]:
    """The experiments if `group` is empty. `unlisted` adds what `--help` and `glob(*)` leave out."""
    if not group:
        return [BASE, *options("experiment")]
    if group not in plugin_groups():
        return []
    return [*options(group), *(OF_EXPERIMENT + name for name in options("experiment") if unlisted)]
