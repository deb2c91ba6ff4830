"""Every operation of the compiler against NumPy, on seeded arrays with all the awkward values in them."""

import itertools

import numpy as np
import pytest

from envfactory.compiler import xp
from envfactory.compiler.graph import DTYPES, UntraceableDtype
from envfactory.compiler.program import compile_function

ALL = sorted(DTYPES, key=str)
SOME = [np.dtype(name) for name in ("bool", "uint8", "int32", "float32", "float64")]
UFUNCS = sorted(
    {one for one in vars(np).values() if isinstance(one, np.ufunc) and one.nout == 1 and not one.signature},
    key=lambda one: one.__name__,
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sample(shape, dtype, seed=0, awkward=True):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        plain, edges = random.normal(0, 3, shape), [0, 1, -1, 0.5, np.nan, np.inf, -np.inf, info.max, info.tiny / 4]
    else:
        info = np.iinfo(dtype)
        plain, edges = random.integers(max(info.min, -70), 70, shape), [0, 1, info.min, info.max, info.bits]
    edges = random.choice(np.array(edges, dtype), shape)
    return np.where(random.random(shape) < 0.4 * awkward, edges, np.asarray(plain).astype(dtype))


def agree(cases, exactly=True):
    """Each case is a function and its arrays. They make one program, which is much quicker to compile than many."""
    functions, arguments, expected = [], [], []
    for function, *given in cases:
        try:
            result = np.asarray(function(*given))
        except (TypeError, ValueError, OverflowError):
            continue
        if result.dtype in DTYPES:
            functions.append(function), arguments.append(tuple(given)), expected.append(result)

    def everything(state, *traced):
        return state, tuple(function(*given) for function, given in zip(functions, traced, strict=True))

    found = compile_function(everything, (), *arguments)(((), *arguments))
    for ours, numpys, given in zip(found, expected, arguments, strict=True):
        if exactly or numpys.dtype.kind != "f":
            np.testing.assert_array_equal(ours, numpys, strict=True, err_msg=str(given))
        else:
            tolerance = 50 * np.finfo(numpys.dtype).eps
            np.testing.assert_allclose(ours, numpys, tolerance, tolerance, strict=True, err_msg=str(given))
    return len(found)


@pytest.mark.parametrize("ufunc", [one for one in UFUNCS if one is not np.isnat], ids=lambda one: one.__name__)
def test_a_ufunc_gives_numpys_bits(ufunc):
    def arrays(dtypes):
        found = [sample(41, dtype, seed) for seed, dtype in enumerate(dtypes)]
        return [found[0], found[1] & 7] if ufunc is np.power and found[1].dtype.kind == "i" else found

    pairs = [(dtype,) * ufunc.nin for dtype in ALL] + [("float32", "int32")[: ufunc.nin]]
    assert agree((ufunc, *arrays(dtypes)) for dtypes in pairs if _done_in_our_dtypes(ufunc, dtypes))


def _done_in_our_dtypes(ufunc, dtypes):
    try:
        return DTYPES.issuperset(ufunc.resolve_dtypes((*map(np.dtype, dtypes), None)))
    except TypeError:
        return False


@pytest.mark.parametrize("operation", [np.add, np.less, lambda x, y: np.where(x > 1, x, y)])
def test_dtypes_are_promoted_as_in_numpy(operation):
    pairs = itertools.combinations(ALL, 2)
    assert agree((operation, sample(9, one), sample(9, other, 1)) for one, other in pairs) == 55


@pytest.mark.parametrize("number", [True, 3, -1, 300, 2.5, np.float32(2), np.nan])
def test_python_numbers_keep_an_arrays_dtype(number):
    operations = [lambda x: x * number, lambda x: number >= x, lambda x: np.clip(x, None, number), lambda x: x**2]
    assert agree((operation, sample(9, dtype)) for operation in operations for dtype in SOME) >= 15


@pytest.mark.parametrize("target", ALL, ids=str)
def test_casts(target):
    def values(source):  # a float that an integer can't hold has no right answer
        has_none = source.kind == "f" and target.kind in "iu"
        found = sample(33, source, awkward=not has_none)
        return abs(found) if has_none and target.kind == "u" else found

    assert agree((lambda x: x.astype(target), values(source)) for source in ALL) == len(ALL)


def test_a_float_that_no_integer_holds_becomes_some_integer():
    x = np.array([np.nan, np.inf, -1e300, 1.5])
    assert compile_function(lambda state, x: (state, x.astype(np.int32)), (), x)(((), x))[3] == 1


SHAPES = [(), (1,), (0,), (5,), (4, 1), (4, 5), (0, 5), (3, 1, 5), (3, 4, 0)]


def test_broadcasting():
    pairs = itertools.product(SHAPES, repeat=2)
    cases = [(sample(one, "float32"), sample(other, "float64", 1)) for one, other in pairs]
    assert agree((lambda x, y: np.hypot(np.sqrt(x) - y, x), *case) for case in cases) > 50


MOVES = [
    lambda x: x[1],
    lambda x: x[-1, ..., None, 1:],
    lambda x: x[::-1, 1::2, -2:0:-1],
    lambda x: x[:, 9:],
    lambda x: x.T[1:][::2, 0],
    lambda x: x.reshape(-1, 6)[1:].T.reshape(-1),
    lambda x: np.permute_dims(x * x, (1, -1, 0)),
    lambda x: np.flip(x, (0, 2)),
    lambda x: np.expand_dims(x, 1).squeeze(1).ravel(),
    lambda x: np.broadcast_to(x[:, :1], (2, 3, 7, 5)),
    lambda x: np.concat([x, x[:, :0], x[:, 1:2] * 2, np.ones((3, 2, 5), np.int8)], axis=1),
    lambda x: np.stack([x[0], x[2]], axis=-1),
    lambda x: np.take(x, [4, -5, 1, 1], axis=2),
    lambda x: np.take(x, np.array([[0, 2], [1, 1]]), axis=1),
    lambda x: np.take(x, 7),
    lambda x: xp.take(np.arange(3.0), (x > 0).astype(np.int8) - 1),
    lambda x: np.take_along_axis(x, np.argmax(x, axis=1, keepdims=True), axis=1),
    lambda x: np.full_like(x, 1) + np.zeros_like(x, dtype=np.uint8) - np.ones_like(x),
    lambda x: np.round(x),
    lambda x: np.clip(x, np.arange(5), 3),
    lambda x: sum(row for row in x),
]


@pytest.mark.parametrize("dtype", SOME, ids=str)
def test_moving_elements(dtype):
    assert agree((move, sample((3, 4, 5), dtype)) for move in MOVES) >= len(MOVES) - 1


@pytest.mark.parametrize("seed", range(5))
def test_random_chains_of_views(seed):
    random = np.random.default_rng(seed)

    def chain():
        ends = [[random.choice([None, *range(-5, 6)]) for _ in range(2)] for _ in range(9)]
        slices = [slice(*pair, random.choice([1, 1, 2, -1, -3])) for pair in ends]
        order = tuple(random.permutation(3))
        return lambda x: (np.transpose(x[tuple(slices[:3])] + 1, order)[slices[3]] * 2)[..., slices[4]]

    assert agree((chain(), sample((7, 6, 8), "int16")) for _ in range(20)) == 20


REDUCTIONS = ["sum", "prod", "max", "min", "argmax", "argmin", "all", "any", "count_nonzero", "mean", "var", "std"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    def reduction(axis, keepdims):
        return lambda x: getattr(np, name)(x, axis=axis, keepdims=keepdims)

    awkward = name not in ("sum", "prod", "mean", "var", "std")  # whether these overflow depends on the order
    cases = [(reduction(-1, False), sample((3, 37), dtype, awkward=awkward)) for dtype in SOME]
    cases += [(reduction(0, False), np.array([[1, np.nan, np.inf], [2, 1, 1]]))]
    for shape, axis in itertools.product([(4, 1, 3), (2, 0, 3)], [None, 0, 1, (0, 2)]):
        cases.append((reduction(axis, axis != 0), sample(shape, "float64", awkward=awkward)))
    assert agree(cases, exactly=awkward) >= 10


def test_a_long_float32_sum_is_as_accurate_as_numpys():
    assert agree([(np.sum, np.full(100_000, 0.1, np.float32))], exactly=False)


def test_matrix_products():
    shapes = [(4,), (3, 4), (4, 2), (2, 4, 4)]
    cases = [
        (np.matmul, sample(one, "int32"), sample(other, "int8")) for one, other in itertools.product(shapes, shapes)
    ]
    assert agree(cases) == 9


def test_other_dtypes_are_refused():
    with pytest.raises(UntraceableDtype, match="float16"):
        compile_function(lambda state, x: (state, x + 1), (), np.zeros(3, np.float16))
