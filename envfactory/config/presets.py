"""The options that ship in `conf/`. Light enough for `envfactory list`."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries a copy inside the package. A checkout has the original beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SUFFIXES = (".yaml", ".yml")


def options(group: str, folder: Path = CONF) -> dict[str, Path]:
    return {path.stem: path for path in sorted((folder / group).glob("*")) if path.suffix.lower() in SUFFIXES}


def summary(path: Path) -> str:
    """Each of our files says what it is on its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
