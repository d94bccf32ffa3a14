"""Other libraries' functions, under their own names and layouts, as thin adapters over `tz.ops`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'terrazzo.compat needs torch: run pip install ".[models]" in the Terrazzo checkout', name="torch"
    )
