"""What a bundle's Python has in place of the parts of Terrazzo that need NumPy or the compiler."""

# A name, below `terrazzo` unless it is NumPy's, and its stand-in, below `launcher`.
_TABLE = {
    "numpy.generic": "substitutes.Absent",
    "numpy.ndarray": "substitutes.Absent",
    "runtime.devices.chosen_target": "host.provider.chosen_target",
    "runtime.devices.current_target": "host.provider.current_target",
    "runtime.devices.use_target": "substitutes.no_scope",
    "host.tensors.numpy_dtype": "packing.torch_dtype",
}


def _split(path: str) -> tuple[str, str]:
    module, _, name = path.rpartition(".")
    return module, name


STAND_INS = {
    _split(name if name.startswith("numpy.") else f"terrazzo.{name}"): _split(
        f"terrazzo.{stand_in}" if stand_in.count(".") > 1 else f"terrazzo.bundle.launcher.{stand_in}"
    )
    for name, stand_in in _TABLE.items()
}
