"""Answers as plain data. A file has a line of JSON for each step, and `zcat` shows it."""

import gzip
import json
import re
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
# Well above what another order of summing or another `log` changes, and well below what one sample more or less does.
TOLERANCE = 2e-5


def plain(answer, path=""):
    """`{path: [kind, values]}` for each leaf. The kind is its library, dtype and shape, or its Python type."""
    if isinstance(answer, list | tuple) or (isinstance(answer, np.ndarray) and answer.dtype == object):
        answer = dict(enumerate(answer))
    if isinstance(answer, dict):
        leaves = {} if answer else {path: ["empty", None]}
        return leaves | {at: leaf for key, one in answer.items() for at, leaf in plain(one, f"{path}/{key}").items()}
    if not hasattr(answer, "dtype"):
        return {path: [type(answer).__name__, answer]}
    library, array = type(answer).__module__.partition(".")[0], np.asarray(answer)
    return {path: [f"{library} {array.dtype}{list(array.shape)}", array.ravel().tolist()]}


def write(name, steps):
    lines = [json.dumps(plain(step)) for step in steps]
    rounded = (json.loads(line, parse_float=lambda text: float(f"{float(text):.7g}")) for line in lines)
    text = "".join(json.dumps(step, separators=(",", ":")) + "\n" for step in rounded)
    (HERE / "trajectories" / f"{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def read(name):
    with gzip.open(HERE / "trajectories" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def as_the_release_had_it(found, recorded):
    """Without `acting` and `done`, and without the keys that now stay, as zeros, while their agent is out."""
    found = {path: leaf for path, leaf in found.items() if not re.search(r"/(acting/\w+|done)$", path)}
    for path in found.keys() - recorded.keys():
        if (agent := re.match(r".*/(red|blue)_\d(?=/)", path)) and not any(found[path][1]):
            del found[path]
            found |= {agent[0]: recorded[agent[0]]} if agent[0] in recorded else {}
    return found


def assert_as_recorded(steps, name, start=0):
    for line, (step, recorded) in enumerate(zip(steps, read(name)[start:], strict=True), start + 1):
        found = as_the_release_had_it(plain(step), recorded)
        assert found.keys() == recorded.keys(), f"line {line} of {name}: {found.keys() ^ recorded.keys()}"
        for path, (kind, expected) in recorded.items():
            where = f"{path} in line {line} of {name} is {found[path]}, and was {[kind, expected]}"
            assert found[path][0] == kind, where
            if "float" in kind:
                assert np.allclose(found[path][1], expected, TOLERANCE, TOLERANCE), where
            else:
                assert found[path][1] == expected, where
