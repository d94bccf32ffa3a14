from dataclasses import replace

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.runtime.specialization import use_target
from terrazzo.targets.cpu import host
from terrazzo.targets.cpu.paths import PATHS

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
        monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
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


def test_a_bad_cap(pretend):
    with pytest.raises(ValueError, match=r"TERRAZZO_CPU is 'sse'.*avx2"):
        pretend(X86, [], "sse")


@tz.kernel
def mark(out: tz.Tensor):
    out[0] = 1


def test_a_path_that_the_host_lacks_is_never_run():
    native, out = host.host_paths(), np.zeros(1)
    lacked = [path for name, path in PATHS.items() if name not in native]
    generic = native["generic"]
    lacked += [generic.on(replace(generic.machine, **part)) for part in ({"cpu": "x"}, {"features": ("x",)})]
    for target in lacked:
        with use_target(target), pytest.raises(ValueError, match="cannot run here"):
            mark[1](out)
    assert not out[0]
