"""LLVM's assembly text for one operation on single numbers, with NumPy's result in every corner.

In that text each line gives a new name to one result, as in `%v3 = fadd double %v1, %v2`. Its integer types have no
sign, so signed and unsigned numbers take different instructions. There is no fast-math flag, so no bit changes.
"""

import struct

import numpy as np

# For floats, signed integers, and unsigned ones or flags. An ordered comparison, as `olt` is, is false for a NaN.
COMPARISONS = {
    "less": ("olt", "slt", "ult"),
    "less_equal": ("ole", "sle", "ule"),
    "greater": ("ogt", "sgt", "ugt"),
    "greater_equal": ("oge", "sge", "uge"),
    "equal": ("oeq", "eq", "eq"),
    "not_equal": ("une", "ne", "ne"),
}

# For each operation and some kinds of dtype: lines that end in the result, {r}. The operands are {a}, {b} and {c},
# their type is {t}, and {x}, {y} and {z} are free. What is not here is left to NumPy's own loop.
_SHIFT = "{x} = icmp ult {t} {b}, {bits}; {y} = OP {t} {a}, {b}; {r} = select i1 {x}, {t} {y}, {t} 0"
_PICK = "{x} = icmp OP {t} {a}, {b}; {r} = select i1 {x}, {t} {a}, {t} {b}"
_PICK_OR_NAN = (  # the first half is one machine instruction, and the second falls away if {b} is a literal
    "{x} = fcmp OP {t} {b}, {a}; {y} = select i1 {x}, {t} {b}, {t} {a}; "
    "{z} = fcmp uno {t} {b}, {b}; {r} = select i1 {z}, {t} {b}, {t} {y}"
)
_MAGNITUDE = "{x} = call {t} @llvm.fabs.f{bits}({t} {a}); {r} = fcmp OP {t} {x}, 0x7FF0000000000000"
_SAME = "{r} = bitcast {t} {a} to {t}"
_LINES: dict[str, dict[str, str]] = {
    "add": {"f": "fadd", "iu": "add", "b": "or"},
    "subtract": {"f": "fsub", "iu": "sub"},
    "multiply": {"f": "fmul", "iub": "mul"},
    "divide": {"f": "fdiv"},
    "square": {"f": "{r} = fmul {t} {a}, {a}", "iu": "{r} = mul {t} {a}, {a}"},
    "negative": {"f": "{r} = fneg {t} {a}", "iu": "{r} = sub {t} 0, {a}"},
    "positive": {"fiu": _SAME},
    "sqrt": {"f": "{r} = call {t} @llvm.sqrt.f{bits}({t} {a})"},
    "absolute": {
        "f": "{r} = call {t} @llvm.fabs.f{bits}({t} {a})",
        "i": "{x} = icmp slt {t} {a}, 0; {y} = sub {t} 0, {a}; {r} = select i1 {x}, {t} {y}, {t} {a}",
        "ub": _SAME,
    },
    "maximum": {
        "f": _PICK_OR_NAN.replace("OP", "ogt"),
        "i": _PICK.replace("OP", "sgt"),
        "ub": _PICK.replace("OP", "ugt"),
    },
    "minimum": {
        "f": _PICK_OR_NAN.replace("OP", "olt"),
        "i": _PICK.replace("OP", "slt"),
        "ub": _PICK.replace("OP", "ult"),
    },
    "isnan": {"f": "{r} = fcmp uno {t} {a}, {a}"},
    "isinf": {"f": _MAGNITUDE.replace("OP", "oeq")},
    "isfinite": {"f": _MAGNITUDE.replace("OP", "olt")},
    "invert": {"iub": "{r} = xor {t} {a}, -1"},
    "logical_not": {"b": "{r} = xor i1 {a}, true"},
    "left_shift": {"iu": _SHIFT.replace("OP", "shl")},
    "right_shift": {
        "u": _SHIFT.replace("OP", "lshr"),
        "i": "{x} = icmp ult {t} {b}, {bits}; {y} = select i1 {x}, {t} {b}, {t} {last_bit}; {r} = ashr {t} {a}, {y}",
    },
    "where": {"fiub": "{r} = select i1 {a}, {t} {b}, {t} {c}"},
}
_LINES |= {f"{family}_{name}": {"iub": name} for family in ("bitwise", "logical") for name in ("and", "or", "xor")}
_LINES |= {
    name: {"f": f"fcmp {real}", "i": f"icmp {signed}", "ub": f"icmp {unsigned}"}
    for name, (real, signed, unsigned) in COMPARISONS.items()
}

DECLARATIONS = "\n".join(
    f"declare {kind} @llvm.{name}.f{bits}({kind})"
    for name in ("sqrt", "fabs")
    for kind, bits in (("float", 32), ("double", 64))
)


def has(name: str, dtype: np.dtype) -> bool:
    return any(dtype.kind in kinds for kinds in _LINES.get(name, ()))


def type_of(dtype: np.dtype) -> str:
    """While it is being worked on. In memory, a flag takes a byte."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def literal(data: bytes, dtype: np.dtype) -> str:
    number = np.frombuffer(data, dtype).item()
    return f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else str(int(number))


def operation(name: str, dtype: np.dtype, operands: list[str], result: str) -> list[str]:
    """`dtype` is that of the last operand."""
    text = next(text for kinds, text in _LINES[name].items() if dtype.kind in kinds)
    if "=" not in text:
        text = f"{{r}} = {text} {{t}} {{a}}, {{b}}"
    names = dict(zip("abc", operands, strict=False)) | {free: result + free for free in "xyz"}
    bits = 8 * dtype.itemsize
    return text.format(r=result, t=type_of(dtype), bits=bits, last_bit=bits - 1, **names).split("; ")


def conversion(source: np.dtype, target: np.dtype, value: str, result: str) -> list[str]:
    given, wanted = f"{type_of(source)} {value}", type_of(target)
    if target.kind == "b":
        return operation("not_equal", source, [value, literal(bytes(source.itemsize), source)], result)
    if source.kind == "f" and target.kind != "f":
        # A float that is out of range has no right answer. `freeze` makes it some number, where LLVM would assume
        # that it never happens. The wider type gives the low bits, as NumPy has them on most processors.
        wide = np.dtype(np.int32 if target.itemsize < 4 else np.int64 if target == np.uint32 else target)
        kind, instruction = type_of(wide), "fptoui" if wide.kind == "u" else "fptosi"
        lines = [f"{result}x = {instruction} {given} to {kind}", f"{result}y = freeze {kind} {result}x"]
        return lines + conversion(wide, target, f"{result}y", result)
    if type_of(source) == wanted:
        instruction = "bitcast"
    elif source.kind == "f":
        instruction = "fpext" if target.itemsize > source.itemsize else "fptrunc"
    elif target.kind == "f":
        instruction = "sitofp" if source.kind == "i" else "uitofp"
    else:
        instruction = "trunc" if target.itemsize < source.itemsize else "sext" if source.kind == "i" else "zext"
    return [f"{result} = {instruction} {given} to {wanted}"]
