"""Targets go by the instruction sets that a machine really has."""

import platform

import pytest

from aiotune.models.backend import host_support, targets
from aiotune.models.backend.tvm_import import tvm

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


@pytest.fixture
def machine(monkeypatch):
    """Pretend that LLVM names the CPU so, and that it runs what `like` runs, less `masked`."""

    def pretend(name, like=None, masked=()):
        flags = [f"-{feature}" for feature in masked]
        spec = tvm.target.Target({"kind": "llvm", "mcpu": like or name, "mattr": flags})
        real = {*map(str, tvm.target.codegen.llvm_get_cpu_features(spec))}
        reported = {feature: feature in real for feature in host_support.INSTRUCTION_SETS}
        monkeypatch.setattr(tvm.target.codegen, "llvm_get_system_cpu", lambda: name)
        monkeypatch.setattr(host_support, "_reported_features", lambda: reported)

    return pretend


@pytest.mark.parametrize(
    ("name", "like", "masked"),
    [
        ("znver3", None, ()),
        ("sapphirerapids", None, ("amx-tile", "aes")),
        ("rocketlake", "sapphirerapids", ()),
    ],
)
def test_the_hosts_spec_is_its_name_where_that_gives_the_right_code(machine, name, like, masked):
    machine(name, like, masked)
    assert targets.resolve(None, 3).spec == {"kind": "llvm", "mcpu": name, "num-cores": 3}


def test_masked_instruction_sets_are_not_used(machine):
    machine("icelake-server", masked=["avx512f"])
    target = targets.resolve(None, 1)
    assert (target.unsupported_reason, target.cpu.lanes, target.cpu.registers) == (None, 8, 16)
    assert "avx2" in target.cpu.features
    assert not any(feature.startswith("avx512") for feature in target.cpu.features)
    assert "lacks avx512" in targets.resolve("icelake-server", 1).unsupported_reason
    fewer = targets.resolve("llvm -mattr=-fma", 1)
    assert set(fewer.cpu.features) == set(target.cpu.features) - {"fma"}


@pytest.mark.parametrize(
    ("like", "lanes", "dot_product"), [("znver4", 16, "avx512vnni"), ("alderlake", 8, "avxvnni")]
)
def test_a_cpu_that_llvm_does_not_know_gets_its_vectors(machine, like, lanes, dot_product):
    machine("x86-64", like)
    target = targets.resolve("native", 1)
    assert (target.unsupported_reason, target.cpu.lanes) == (None, lanes)
    assert {"fma", dot_product} <= set(target.cpu.features)
    assert targets.resolve("haswell", 1).unsupported_reason is None


def test_another_architecture_has_its_own_features():
    assert targets.resolve("cortex-a53", 1).cpu.features == ()
    target = targets.resolve("neoverse-n1", 1)
    assert "dotprod" in target.cpu.features
    assert target.unsupported_reason == "this machine is x86_64"
