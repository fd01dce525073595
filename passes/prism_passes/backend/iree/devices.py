"""What a module is compiled for. IREE is asked what an architecture has, so there is no table of them here."""

import functools
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from iree.compiler.tools.binaries import find_tool

from prism_passes.backend.codegen.workgroup import AVX2, AVX512, NEON, SSE, STACK_BYTES, Processor
from prism_passes.backend.iree import instructions
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal, UsageError, printable, suggestion
from prism_passes.module_format import DRIVERS


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    flags: tuple[str, ...]
    """For IREE's compiler."""
    processor: Processor | None = None
    """None for a GPU, which gets no vector kernels."""
    machine: str | None = None
    """Of a CPU: x86-64 or aarch64."""
    instructions: tuple[str, ...] = ()
    """The extensions that a CPU must have."""
    lacks: frozenset[DType] = frozenset()

    @property
    def cpu(self) -> Processor:
        if self.processor is None:
            raise Refusal("its kernel is for CPUs")
        return self.processor

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


@dataclass(frozen=True)
class _Gpu:
    option: str | None
    default: str
    others: str


_GPUS = {
    "cuda": _Gpu("--iree-cuda-target", "sm_60", "sm_70, sm_80, sm_86 or sm_120; newer GPUs run code for older ones"),
    "rocm": _Gpu("--iree-rocm-target", "gfx942", "gfx90a, gfx950, gfx1100 or gfx1201, as `rocminfo` names the GPU"),
    "vulkan": _Gpu("--iree-vulkan-target", "portable", "rdna3, ampere, arc or valhall4"),
    "metal": _Gpu(None, "apple", "no other"),
}
# Android's baseline, which is IREE's default, with 8- and 16-bit types. It assumes nothing about subgroups.
_PORTABLE_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {iree_codegen.target_info'
    ' = #iree_gpu.target<arch = "portable", features = "spirv:v1.6,cap:Shader", wgp = <'
    "compute = fp32|fp16|int32|int16|int8, storage = b32|b16|b8, subgroup = none, subgroup_size_choices = [64], "
    "max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]> : !hal.device"
)
_TYPES_BY_CAPABILITY = {
    "fp64": ["f8"],
    "fp16": ["f2"],
    "int64": ["i8", "u8"],
    "int16": ["i2", "u2"],
    "int8": ["i1", "u1"],
}
_TRIPLES = {"x86-64": "x86_64-unknown-unknown-eabi-elf", "aarch64": "aarch64-unknown-unknown-eabi-elf"}
_CPU_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-debug-symbols=false",
    f"--iree-llvmcpu-stack-allocation-limit={STACK_BYTES}",
)


def device_named(name: str = "cpu", arch: str | None = None) -> Device:
    if not isinstance(name, str) or name not in DRIVERS:
        raise UsageError(printable(f"there is no device '{name}'; choose from {', '.join(DRIVERS)}"))
    if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"[\w.-]+", arch, re.ASCII)):
        raise UsageError(f"{arch!r} is not the name of an architecture")
    return _cpu(arch or "host") if name == "cpu" else _gpu(name, arch or _GPUS[name].default)


@functools.cache
def _gpu(name: str, arch: str) -> Device:
    gpu = _GPUS[name]
    # Apple's own compiler is not needed: the driver builds the shaders from source when the module is loaded.
    choice = f"{gpu.option}={arch}" if gpu.option else "--iree-metal-compile-to-metallib=false"
    flags: tuple[str, ...] = f"--iree-hal-target-device={DRIVERS[name]}", choice
    if (name, arch) == ("vulkan", "portable"):
        flags = (f"--iree-hal-target-device={_PORTABLE_VULKAN}",)
    found = re.search(r"compute = +([\w|]+), storage = +([\w|]+)", _description(*flags))
    if found is None or (gpu.option is None and arch != gpu.default):
        raise UsageError(f"IREE knows no {name} architecture '{arch}'; try the default, {gpu.default}, or {gpu.others}")
    computes, stores = (group.split("|") for group in found.groups())
    if "b8" not in stores:
        raise UsageError(f"{arch} cannot store single bytes, and IREE then loses bools; try the default, {gpu.default}")
    missing = _TYPES_BY_CAPABILITY.keys() - set(computes)
    if name == "vulkan":  # even where it has the type, it has no exp or log for it
        missing.add("fp64")
    lacks = {np.dtype(code) for capability in missing for code in _TYPES_BY_CAPABILITY[capability]}
    if types.INT64 in lacks:
        flags += ("--iree-input-demote-i64-to-i32",)
    return Device(name, arch, flags, lacks=frozenset(lacks))


@functools.cache
def _cpu(arch: str) -> Device:
    known: list[str] = []
    triples = {"host": [""], "aarch64": [_TRIPLES["aarch64"]]}.get(arch, [*_TRIPLES.values()])
    for triple in triples:
        flags = [*_CPU_FLAGS, f"--iree-llvmcpu-target-cpu={'generic' if arch == 'aarch64' else arch}"]
        flags += [f"--iree-llvmcpu-target-triple={triple}"] if triple else []
        description = _description(*flags)
        if accepted := re.search(r"List of accepted CPUs: (.*)", description):
            known += accepted[1].split(", ")
        elif found := re.search(r'cpu_features = "(.*?)".*target_triple = "(x86_64|aarch64|arm64)', description):
            return _cpu_with(arch, flags, "x86-64" if found[2] == "x86_64" else "aarch64", found[1])
    hint = suggestion(arch, known) or "; try x86-64-v2, x86-64-v3, x86-64-v4, aarch64, or a name that clang knows"
    raise UsageError(f"IREE knows no x86-64 or aarch64 processor '{arch}'{hint}")


def _cpu_with(arch: str, flags: list[str], machine: str, features: str) -> Device:
    states = {feature[1:]: feature[0] == "+" for feature in features.split(",") if feature}
    needed = instructions.checkable(machine, [name for name, is_on in states.items() if is_on])
    usable = instructions.usable(machine, needed)
    if unused := [f"-{name}" for name, is_on in states.items() if not (is_on and name in usable)]:
        if arch == "host" and (named := re.search(r'cpu = "(.+?)"', _description(*flags))):
            flags = [*_CPU_FLAGS, f"--iree-llvmcpu-target-cpu={named[1]}"]
        flags = [*flags, f"--iree-llvmcpu-target-cpu-features={','.join([*(f'+{n}' for n in needed), *unused])}"]
    return Device("cpu", arch, tuple(flags), _processor(machine, needed), machine, needed)


def _processor(machine: str, extensions: Collection[str]) -> Processor:
    if machine == "aarch64":
        return NEON
    if "avx512f" in extensions:
        return AVX512
    return AVX2 if "avx" in extensions else SSE


@functools.cache
def _description(*flags: str) -> str:
    """From a process of its own, because IREE crashes on some names that it does not know."""
    command = [find_tool("iree-compile"), "-", "--compile-to=preprocessing", *flags]
    finished = subprocess.run(command, input="module {}", capture_output=True, text=True, errors="replace", check=False)
    return finished.stdout + finished.stderr
