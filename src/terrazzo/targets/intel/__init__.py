"""Intel GPUs: the target `xpu`, and a backend that builds SPIR-V."""
