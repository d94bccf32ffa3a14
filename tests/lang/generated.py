"""Loads generated source from a file, where the front end can read it."""

import os
import runpy
import textwrap

import ml_dtypes
import numpy as np


def load_source(folder, text):
    path = folder / f"generated_{len(list(folder.iterdir()))}.py"
    path.write_text(f"import math\nimport terrazzo as tz\n{text}")
    return runpy.run_path(str(path))


def seeds(count):
    """The quick set, or those that TERRAZZO_TEST_SEEDS=first:stop names."""
    return range(*map(int, os.environ.get("TERRAZZO_TEST_SEEDS", f"0:{count}").split(":")))


def kernel_of(folder, parameters, body, prelude=""):
    """A kernel with these lines as its body."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return load_source(folder, f"{prelude}\n@tz.kernel\ndef run({parameters}):\n{lines}\n")["run"]


def numpy_dtype(dtype):
    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))
