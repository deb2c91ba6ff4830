"""What a compiled program promises at its boundary."""

import gc
import sys
import threading

import numpy as np
import pytest

from envfactory.compiler import Untraceable, call_python, machine, require, xp
from envfactory.compiler.program import compile_function

X = np.arange(6.0).reshape(2, 3)


def compiled(function, *examples, **options):
    program = compile_function(lambda state, *given: (state, function(*given)), (), *examples, **options)
    return lambda *given: program(((), *given))


def unaligned():
    return np.frombuffer(bytes(49), np.float64, 6, 1).reshape(2, 3)


@pytest.mark.parametrize(
    "other",
    [
        *(X[:1], X.T.copy(), X.ravel(), X[None], X.astype(np.float32), X.astype(">f8"), np.asfortranarray(X)),
        *(unaligned(), X.view(np.int64), np.broadcast_to(1.0, (2, 3)), np.ma.array(X), X.tolist(), 1.0),
        *(np.float64(1), None, {}),
    ],
)
def test_only_arrays_like_the_example_are_read(other):
    double = compiled(lambda x: 2 * x, X)
    assert double(other) is None
    assert double(X).tolist() == (2 * X).tolist()


def test_scalars_stand_for_arrays_with_no_axes():
    add = compiled(lambda x, n: x + n, 1.0, np.int8(1))
    assert [add(x, np.int8(2)).item() for x in (0.5, np.float64(1), np.array(2.0))] == [2.5, 3, 4]
    assert add(1, np.int8(2)) is add(np.float32(1), np.int8(2)) is add(1.0, 2) is None


def test_trees_go_in_and_come_out():
    example = {"a": (X, X), 3: X, "text": np.array(["unused"], object)}
    program = compiled(lambda given: {"z": (given["a"][1] + given[3], None), "a": "text"}, example)
    found = program(example)
    assert list(found) == ["z", "a"] and found["z"][1] is None and found["z"][0].tolist() == (2 * X).tolist()
    assert program({"a": (X,), 3: X}) is program({"a": (X, X)}) is program(7) is None


def test_every_result_is_a_new_array():
    constant = np.arange(3)
    results = compiled(lambda x: (x, x, y := x + 1, y, y.reshape(6), constant), X)(X)
    assert [one.tolist() for one in results[:5:2]] == [X.tolist(), (X + 1).tolist(), (X + 1).ravel().tolist()]
    arrays = [*results, X, constant]
    assert sum(np.shares_memory(one, other) for one in arrays for other in arrays) == len(arrays)


def test_the_state_changes_in_place_and_only_if_all_is_well():
    def swap(state, x):
        require(np.all(x > 0))
        return {"a": state["b"], "b": state["a"] + x, "c": state["c"]}, state["a"]

    state = {"a": np.zeros(2), "b": np.ones(2), "c": np.ones(1)}
    program = compile_function(swap, state, np.ones(2))
    assert program((state, np.full(2, 5.0))).tolist() == [0, 0]
    assert program((state, np.zeros(2))) is None
    state["b"].flags.writeable = False
    assert program((state, np.ones(2))) is None
    assert (state["a"].tolist(), state["b"].tolist()) == ([1, 1], [5, 5])


def test_the_state_keeps_its_form():
    with pytest.raises(ValueError, match="would become"):
        compile_function(lambda state: (state[:1], ()), np.zeros(2))


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_bounds_stops_the_program(index):
    take = compiled(lambda x, places: np.take(x, places, axis=1), X, np.zeros(2, int))
    assert take(X, np.array([0, index])) is None
    assert take(X, np.array([-3, 2])).tolist() == [[0, 2], [3, 5]]
    with pytest.raises(IndexError):
        compiled(lambda x: np.take(x, [index], axis=1), X)


def test_an_index_made_from_a_nan_is_in_bounds_or_stops_the_program():
    found = compiled(lambda x: xp.take(X, x.astype(int)), X)(X * np.nan)
    assert found is None or np.isin(found, X).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.sort(x), "no sort"),
        (lambda x: x.cumsum(), "no cumsum"),
        (lambda x: np.add.reduce(x), "plain call"),
        (lambda x: np.sum(x, where=x > 0), "does not take"),
        (lambda x: x if x[0, 0] else -x, "branch"),
        (lambda x: np.array(x), "NumPy array"),
        (lambda x: x[x > 0], "take or where"),
        (lambda x: x.__setitem__(0, 1), "write"),
    ],
)
def test_what_can_not_be_compiled_is_named(function, words):
    with pytest.raises(Untraceable, match=words):
        compiled(function, X)


def test_an_array_can_not_be_kept_for_another_program():
    kept = []
    compiled(kept.append, X)
    with pytest.raises(Untraceable, match="earlier call"):
        compiled(lambda x: x + kept[0], X)


def test_the_namespace_is_numpys_with_an_asarray_that_traces():
    assert compiled(lambda x: xp.asarray(x, dtype=xp.int8) + xp.asarray([1, 2, 3]), X)(X)[1].tolist() == [4, 6, 8]


def test_python_is_called_in_every_run_with_arrays_of_its_own():
    seen = []

    def sort(given):
        seen.append(given["x"])
        return np.sort(given["x"]) / (len(seen) < 3)

    program = compiled(lambda x: call_python(sort, ({"x": -x},), X) + 1, X)
    assert [program(X * factor)[0].tolist() for factor in (1, 2)] == [[-1, 0, 1], [-3, -1, 1]]
    assert [one[0, 1] for one in seen] == [-1, -2]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        program(X)


def test_a_program_that_is_running_is_not_entered_again():
    inner = []
    program = compiled(lambda x: (call_python(lambda: inner.append(program(X)), (), None), x), X)
    assert program(X)[1].tolist() == X.tolist() and inner == [None]


def test_nothing_leaks():
    def function(x):
        require(x["a"][0, 0] < 1)
        return {"a": (x["a"] + 1,)}

    program, good, bad = compiled(function, {"a": X}), {"a": X}, {"a": X + 1}
    gc.collect()
    before = sys.getrefcount(X), sys.getrefcount(bad["a"]), sys.getallocatedblocks()
    for _ in range(2000):
        program(good), program(bad), program({})
    assert (sys.getrefcount(X), sys.getrefcount(bad["a"])) == before[:2]
    assert sys.getallocatedblocks() < before[2] + 200


def test_equal_programs_share_their_code():
    compiled(lambda x: x * 1.25 + 7, X)
    known = len(machine._MACHINE._addresses)
    assert compiled(lambda x: x * 1.25 + 7, X)(X)[0, 0] == 7
    assert len(machine._MACHINE._addresses) == known


def test_long_chains_and_shared_values_compile():
    def function(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        for _ in range(600):
            x = x + 1
        return x

    x = np.arange(50)
    np.testing.assert_array_equal(compiled(function, x)(x), function(x))


def test_programs_without_the_gil_run_on_threads():
    x, results = np.arange(10_000.0), []

    def function(x):
        require(x[0] == 0)
        return np.sum(np.exp(x / 1e4)) + x

    def work(program):
        results.extend(program(x)[0] for _ in range(50))

    threads = [threading.Thread(target=work, args=[compiled(function, x, gil=False)]) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == pytest.approx([np.exp(x / 1e4).sum()] * 150)
