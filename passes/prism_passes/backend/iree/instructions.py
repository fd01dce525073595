"""Keeping a module from running on a processor that lacks its instructions.

The module checks for itself, as it is loaded, so the check holds under any IREE runtime. Extensions that IREE cannot
look for at run time are left unused.
"""

from collections.abc import Collection, Sequence

from prism_passes.backend.codegen.expressions import quoted
from prism_passes.module_format import CHECK_END, CHECK_START

_FAILED_PRECONDITION = 9
_REMEDY = "compile the model on this machine, or for an older --arch"
# In LLVM's spelling, which is also IREE's.
_CHECKABLE = {
    "x86-64": "sse3 ssse3 sse4.1 sse4.2 avx fma f16c avx2 avx512f avx512cd avx512vl avx512dq avx512bw avx512vbmi "
    "avx512vbmi2 avx512vnni avx512bf16 avx512fp16",
    "aarch64": "fullfp16 fp16fml dotprod i8mm bf16",
}
# What every processor has that has the machine or the extension on the left.
_IMPLIED = {
    "x86-64": "64bit x87 cmov cx8 fxsr mmx sse sse2",
    "sse4.2": "popcnt crc32 sahf",
    "avx2": "bmi bmi2 lzcnt movbe prfchw",
    "aarch64": "fp-armv8 neon v8a reserve-x18",
}


def checkable(machine: str, features: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in _CHECKABLE[machine].split() if name in features)


def usable(machine: str, checked: Sequence[str]) -> set[str]:
    return {*checked, *(name for each in (machine, *checked) for name in _IMPLIED.get(each, "").split())}


def guard(instructions: Sequence[str]) -> str:
    """An initializer that fails for want of any of them."""
    lines = [
        "%first = arith.constant 0 : index",
        "%device = hal.devices.get %first : !hal.device",
        f"%status = arith.constant {_FAILED_PRECONDITION} : i32",
    ]
    for n, name in enumerate(instructions):
        message = quoted(f"{CHECK_START}it needs {name}, which this processor lacks; {_REMEDY}{CHECK_END}")
        lines += [
            f'%known{n}, %has{n} = hal.device.query<%device : !hal.device> key("hal.cpu" :: "{name}") : i1, i1 = false',
            f"scf.if %has{n} {{}} else {{ util.status.check_ok %status, {message} }}",
        ]
    return "\n".join(["util.initializer {", *lines, "util.return", "}"])
