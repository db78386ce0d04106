"""A pytest plugin, `-p as_zen5`, under which the kernels take the paths of Zen 4 and 5 on any x86-64 processor.

LLVM cuts wide vectors into the registers that there are. Only AVX-512's own instructions need stand-ins, which keep
the denormals that those for bfloat16 flush. They prove a kernel's logic, and nothing about its speed.
"""

from functools import partial, reduce
from operator import add
from unittest.mock import patch

from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.functions import halves
from tilewise_kernels.llvm.language import Code, Value

call, cast = Code.call, Value.cast


class Features(compiler.llvm.FeatureMap):
    """The kernels ask for one feature at a time, and LLVM gets the true list."""

    def get(self, name):
        return name in ("avx512f", "avx512bf16", "avx512vnni") or super().get(name)


def integer_products(element, extension, total, left, right):
    products = cast(cast(left, "bitcast", element), extension, "i32")
    products *= cast(cast(right, "bitcast", element), "sext", "i32")
    each = products.lanes // total.lanes
    return reduce(add, (products.pick(range(first, products.lanes, each)) for first in range(each)), total)


def bfloat16_products(total, left, right):
    (left_low, left_high), (right_low, right_high) = halves(left), halves(right)
    return total + left_high * right_high + left_low * right_low


def fraction(x, *_):
    return (x - x.apply("floor")).where(x.apply("fabs").equals(float("inf")).equals(0), 0)


def scaled(x, power, *_):
    """By two factors, which reach from zero to infinity where one would not."""
    whole = cast(power.apply("floor").at_least(-252).at_most(254).where(power.equals(power), 0), "fptosi", "i32") + 254
    first, second = (cast(bits << 23, "bitcast", "float") for bits in (whole >> 1, whole - (whole >> 1)))
    return x * first * second


def looked_up(table, indices):
    code, indices, result = table.code, indices & table.lanes - 1, table
    for lane in range(table.lanes):
        index = code.emit(indices.element, 0, f"extractelement {indices}, i32 {lane}")
        entry = code.emit(table.element, 0, f"extractelement {table}, {index}")
        result = code.emit(table.element, table.lanes, f"insertelement {result}, {entry}, i32 {lane}")
    return result


STAND_INS = {
    "llvm.x86.avx512.vpdpbusd.512": partial(integer_products, "i8", "zext"),
    "llvm.x86.avx512.vpdpwssd.512": partial(integer_products, "i16", "sext"),
    "llvm.x86.avx512bf16.dpbf16ps.512": bfloat16_products,
    "llvm.x86.avx512.mask.reduce.ps.512": fraction,
    "llvm.x86.avx512.mask.scalef.ps.512": scaled,
    "llvm.x86.avx512.permvar.hi.512": looked_up,
    "llvm.x86.avx512.permvar.sf.512": looked_up,
}


def call_or_stand_in(code, like, function, *arguments, flags=""):
    if function in STAND_INS:
        return STAND_INS[function](*arguments)
    return call(code, like, function, *arguments, flags=flags)


def cast_without_bfloat16(value, operation, element):
    """Its bits are kept as integers."""
    if operation == "fptrunc":
        with patch.object(value.code, "target", value.code.target._replace(pairs=False)):
            return value.rounded()
    return cast(value, operation, "i16" if element == "bfloat" else element)


def pytest_configure():
    features = Features(compiler.llvm.get_host_cpu_features())
    compiler._machine_features, cpu.is_zen, cpu.has_amx = lambda: features, lambda: True, lambda: False
    compiler.target.cache_clear()
    Code.call, Value.cast = call_or_stand_in, cast_without_bfloat16
