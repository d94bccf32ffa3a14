from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import terrazzo as tz
from terrazzo import diagnostics
from terrazzo.host.provider import use_target
from terrazzo.targets.cpu import host
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS

X86, ARM, APPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"


def features_of(path, without=None):
    return [feature for feature in PATHS[path].machine.features if feature != without]


@pytest.fixture
def pretend(monkeypatch):
    """Makes detection see another CPU. Nothing may be run under it."""

    def forget():
        host.host_paths.cache_clear()
        host.host_target.cache_clear()

    def choose(triple, features, cap="", amx_allowed=True):
        monkeypatch.setattr(host.llvm, "get_process_triple", lambda: triple)
        reported = dict.fromkeys(features if triple == X86 else (), True)  # LLVM never reports Arm's bf16
        monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: reported)
        monkeypatch.setattr(host, "_arm_has", lambda feature: feature in features)
        monkeypatch.setattr(diagnostics, "_warned", set())
        monkeypatch.setattr(host, "_may_use_amx", lambda: amx_allowed)
        monkeypatch.setenv("TERRAZZO_CPU", cap)
        forget()
        return host.host_target()

    yield choose
    forget()


@pytest.mark.parametrize(
    ("triple", "features", "cap", "expected"),
    [
        (X86, [], "", "generic"),
        (X86, features_of("avx2", without="fma"), "", "generic"),
        (X86, features_of("avx2"), "", "avx2"),
        (X86, features_of("avx2"), "amx", "avx2"),
        (X86, features_of("amx", without="avx512bf16"), "", "avx512"),
        (X86, features_of("amx"), "", "amx"),
        (X86, features_of("amx"), "avx512-bf16", "avx512-bf16"),
        (X86, features_of("amx"), " AVX2 ", "avx2"),
        (X86, features_of("amx"), "generic", "generic"),
        (X86, features_of("amx"), "neon", "generic"),
        (ARM, ["bf16"], "", "neon"),
        (ARM, ["bf16"], "avx2", "generic"),
        (APPLE, [], "", "neon"),
    ],
)
def test_the_fastest_path_that_the_cpu_has_and_the_cap_allows(pretend, triple, features, cap, expected):
    target = pretend(triple, features, cap)
    assert (target.name, target.machine.triple) == (expected, triple)
    assert set(target.machine.features) <= {*features, "neon"}


def test_amx_needs_the_permission_of_the_system(pretend):
    assert pretend(X86, features_of("amx"), amx_allowed=False).name == "avx512-bf16"


def test_arm_without_bf16_has_no_bfdot(pretend):
    assert pretend(ARM, ["bf16"]).matrix_atom(tz.bfloat16).name == "bfdot"
    assert pretend(ARM, []).matrix_atom(tz.bfloat16).name == "multiply_add"


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, features_of("avx2"), []),
        (X86, [*features_of("avx2"), "avxvnni"], ["vpdpbusd"]),
        (X86, [*features_of("avx512"), "avxvnni"], []),
        (X86, [*features_of("avx512"), "avx512vnni"], ["vpdpbusd"]),
        (X86, features_of("amx"), ["vpdpbusd"]),
        (X86, [*features_of("amx"), "amx-int8"], ["tdpbssd", "vpdpbusd"]),
        (ARM, ["bf16"], []),
        (APPLE, ["dotprod"], ["sdot"]),
        (ARM, ["bf16", "dotprod", "i8mm"], ["smmla", "sdot"]),
    ],
)
def test_a_path_has_the_int8_instructions_of_its_host_and_no_others(pretend, triple, features, expected):
    target = pretend(triple, features)
    optional = ("vpdpbusd", "tdpbssd", "smmla", "sdot")
    assert [atom.name for atom in target.atoms if atom.name in optional] == expected
    assert all(map(target.supports, target.atoms))
    assert set(target.machine.features) <= {*features, "neon"}
    assert target.matrix_atom(tz.int8).operand_dtype is not tz.int8


@pytest.mark.parametrize("name", EXTENDED_PATHS)
def test_an_extended_path_is_what_a_host_with_its_features_takes(pretend, name):
    path = EXTENDED_PATHS[name]
    target = pretend(path.machine.triple, path.machine.features)
    assert (target.name, target.machine, target.atoms) == (path.name, path.machine, path.atoms)
    assert repr(path) != repr(PATHS[path.name])  # which the cache's key holds


@pytest.mark.parametrize("present", [False, True])
@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize(
    ("feature", "entry", "bit", "sysctl"),
    [("bf16", 26, 14, b"FEAT_BF16"), ("i8mm", 26, 13, b"FEAT_I8MM"), ("dotprod", 16, 20, b"FEAT_DotProd")],
)
def test_the_system_says_what_arm_has(monkeypatch, platform, present, feature, entry, bit, sysctl):
    def getauxval(key):  # every other bit is the opposite of the feature's
        return {entry: 1 << bit if present else ~(1 << bit)}[key.value]

    def sysctlbyname(name, value, size, new, new_size):
        value._obj.value = {b"hw.optional.arm." + sysctl: present}[name]
        return 0

    libc = SimpleNamespace(getauxval=getauxval, sysctlbyname=sysctlbyname)
    with monkeypatch.context() as patch:
        patch.setattr(host.ctypes, "CDLL", lambda name: libc)
        patch.setattr(host.sys, "platform", platform)
        found = host._arm_has(feature)
    assert found is present


@pytest.mark.parametrize(
    ("triple", "features", "cap", "warning"),
    [
        (X86, features_of("amx"), "", "avx512-bf16 path and not amx: the system denied"),
        (
            X86,
            features_of("avx2", without="fma"),
            "",
            "generic CPU path, and no tuned one: the CPU does not report fma.",
        ),
        ("riscv64-unknown-linux-gnu", [], "", "there is none for riscv64"),
        (X86, features_of("amx"), "avx2", None),
        (X86, features_of("avx2"), "generic", None),
        (X86, features_of("avx2"), "", None),
        (ARM, [], "", None),
    ],
)
def test_only_a_slow_path_that_nobody_chose_is_announced(pretend, caplog, triple, features, cap, warning):
    pretend(triple, features, cap, amx_allowed=False)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_bad_cap(pretend):
    with pytest.raises(ValueError, match=r"TERRAZZO_CPU is 'sse'.*avx2"):
        pretend(X86, [], "sse")


@tz.kernel
def mark(out: tz.Tensor):
    out[0] = 1


def test_a_path_that_the_host_lacks_is_never_run():
    native, out = host.host_paths(), np.zeros(1)
    lacked = [path for name, path in PATHS.items() if name not in native]
    lacked += [
        path
        for path in EXTENDED_PATHS.values()
        if not native.get(path.name, PATHS["generic"]).features >= path.features
    ]
    generic = native["generic"]
    lacked += [generic.on(replace(generic.machine, **part)) for part in ({"cpu": "x"}, {"features": ("x",)})]
    for target in lacked:
        with use_target(target), pytest.raises(ValueError, match="cannot run here"):
            mark[1](out)
    assert not out[0]
