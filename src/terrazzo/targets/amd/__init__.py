"""AMD GPUs: a file of facts and atoms for each family, the emitter, and the assembler and linker."""

TRIPLE = "amdgcn-amd-amdhsa"
