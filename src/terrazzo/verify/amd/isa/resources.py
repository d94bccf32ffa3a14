"""What a kernel's descriptor and metadata say that it needs, under the names that reports show."""

from terrazzo.verify.amd.isa.code_object import Kernel

_METADATA = {"largest workgroup": ".max_flat_workgroup_size", "workgroup": ".reqd_workgroup_size"}
_METADATA |= {"cluster": ".cluster_dims", "VGPRs used": ".vgpr_count", "SGPRs used": ".sgpr_count"}
_METADATA |= {"VGPRs spilled": ".vgpr_spill_count", "SGPRs spilled": ".sgpr_spill_count"}


def resources_of(kernel: Kernel) -> dict[str, object]:
    descriptor = kernel.descriptor
    stated = {name: kernel.metadata.get(key) for name, key in _METADATA.items()}
    return {
        "VGPRs": descriptor.vgprs,
        "AGPRs": descriptor.agprs,
        "SGPRs": descriptor.sgprs,
        "LDS bytes": descriptor.lds_bytes,
        "scratch bytes": descriptor.scratch_bytes,
        "kernarg bytes": descriptor.kernarg_bytes,
        "preloaded kernargs": list(descriptor.preloaded_kernargs) or None,
        "wave size": descriptor.wave_size,
        **{name: value for name, value in stated.items() if isinstance(value, int | list)},
    }
