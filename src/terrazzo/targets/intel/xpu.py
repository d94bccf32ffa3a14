"""xpu: Intel GPUs whose DPAS is 16 lanes wide: Data Center GPU Max, Arc B-series, Lunar and Panther Lake."""

from dataclasses import replace

from terrazzo.formats.dtypes import DType, bfloat16, float16, int8
from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.gpu.atoms import FragmentLayout, bits, read_chunk, wave_atom
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.intel.backend import IntelBackend
from terrazzo.targets.llvm.codegen import Machine


def _dpas(name: str, dtype: DType) -> MatrixAtom:
    """Build the atom of a function of cl_intel_subgroup_matrix_multiply_accumulate.

    A lane holds 16 bits of each of a's eight rows, and one column of b and of c.
    """
    run = 16 // dtype.bits
    K, rows, columns = 16 * run, bits("m", 1, 8), bits("n", 1, 16)
    fragments = (
        FragmentLayout(bits("k", run, K), bits("k", 1, run) + rows),
        FragmentLayout(columns, bits("k", 1, K)),
        FragmentLayout(columns, rows),
    )
    function = f"intel_sub_group_{name}_{name}_matrix_mad_k{K}"
    total, mangled = ("<8 x float>", "Dv8_f") if dtype.is_float else ("<8 x i32>", "S0_")
    text = f"""
        %d = call spir_func {total} @_Z{len(function)}{function}Dv8_sDv8_i{mangled}({{}})
        ret {total} %d""".format(f"<8 x i16> %0, <8 x i32> %1, {total} %2")
    atom = wave_atom(f"dpas.8x16x{K}.{name}", (8, 16, K), dtype, fragments, lambda _: text, "xpu")
    return replace(atom, steps_along_k=True)


_LOAD = """
    %above = icmp sge i32 %1, 0
    %below = icmp slt i32 %1, %2
    %inside = and i1 %above, %below
    br i1 %inside, label %load, label %done
load:
    %offset = zext i32 %1 to i64
    %address = getelementptr i8, ptr addrspace(1) %0, i64 %offset
    %words = load <4 x i32>, ptr addrspace(1) %address, align 16
    br label %done
done:
    %chunk = phi <4 x i32> [%words, %load], [zeroinitializer, %3]
    ret <4 x i32> %chunk"""


class _Xpu(GpuTarget):
    def supports(self, atom: Atom | CopyAtom) -> bool:
        """The text of an atom that asks for no feature may still use types that SPIR-V lacks."""
        return bool(atom.features) and super().supports(atom)


XPU = _Xpu(
    name="xpu",
    backend=IntelBackend(Machine("spirv64-unknown-unknown", "")),
    features=frozenset({"xpu"}),
    wave_size=16,
    registers=256,
    shared_bytes=128 << 10,
    banks=Banks(16, 16),
    unit=Unit(
        simds=8, waves_per_simd=8, registers_per_lane=1024, register_granule=128, shared_bytes=128 << 10
    ),
    units=64,
    atoms=(_dpas("bf16", bfloat16), _dpas("f16", float16), _dpas("i8", int8)),
    copy_atoms=(CopyAtom("load.d32x4", "registers", read_chunk, _LOAD, ("xpu",)),),
    needs_alignment=True,
)
