"""Reads a table of GEMM launches, and profiles each for the timing model."""

import csv
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from terrazzo.bench.estimates.launchers import gemm_launch
from terrazzo.diagnostics import warn_once
from terrazzo.verify.amd.timing.devices import FITTED, Constants
from terrazzo.verify.amd.timing.model import time_profile
from terrazzo.verify.amd.timing.tracing import Profile, profile_code_object
from terrazzo.verify.emulation.outcomes import EmulationError

MAX_ROWS = 100_000
_ROTATED_COPIES, _INFINITY_CACHE_BYTES = 101, 256 << 20
_REQUIRED = ("binary_path", "M", "N", "K")
_COLUMNS = (*_REQUIRED, "chip", "cu_count", "kernel_name", "split", "bias", "outdtype", "measured_us")


class Row(NamedTuple):
    """One launch. It holds no measurement, so that no estimate can depend on one."""

    line: int
    chip: str | None
    cu_count: int | None
    binary_path: str
    kernel_name: str | None
    M: int
    N: int
    K: int
    split: int
    bias: bool
    outdtype: str

    @property
    def family(self) -> str:
        return PurePosixPath(self.binary_path).parent.name


class Profiled(NamedTuple):
    profile: Profile
    tensor_bytes: int
    cleared_bytes: int  # That the launcher sets to zero first, which is part of AMD's measurement.

    @property
    def is_warm(self) -> bool:
        """Whether the copies of the tensors that AMD's harness takes in turn fit in the Infinity Cache."""
        return bool(_ROTATED_COPIES * self.tensor_bytes <= _INFINITY_CACHE_BYTES)

    def clearing_microseconds(self, constants: Constants = FITTED) -> float:
        if not self.cleared_bytes:
            return 0.0
        rate = self.profile.device.dram_bytes_per_ns * constants.write_efficiency
        return (constants.launch_ns + self.cleared_bytes / rate) / 1000

    def microseconds(self, constants: Constants = FITTED) -> float:
        return time_profile(self.profile, self.is_warm, constants).microseconds + self.clearing_microseconds(
            constants
        )


def _number(cells: dict[str, str], name: str) -> float | None:
    if not cells.get(name):
        return None
    try:
        if math.isfinite(value := float(cells[name])) and value >= 0:
            return value
    except ValueError:
        pass
    raise ValueError(f"{name} is {cells[name]!r:.40}; it should be a number, and not negative")


def _count(cells: dict[str, str], name: str) -> int | None:
    if (value := _number(cells, name)) is not None and not value.is_integer():
        raise ValueError(f"{name} is {value}; it should be a whole number")
    return None if value is None else int(value)


def _row(line: int, cells: dict[str, str]) -> Row:
    if empty := [name for name in _REQUIRED if not cells.get(name)]:
        raise ValueError(f"{empty[0]} is empty")
    if (bias := cells.get("bias", "").lower()) not in ("", "true", "false", "0", "1"):
        raise ValueError(f"bias is {bias!r:.40}; it should be True or False")
    if (dtype := cells.get("outdtype", "")).removeprefix("torch.") not in ("", "bfloat16", "float32"):
        raise ValueError(f"outdtype is {dtype!r:.40}; it should be torch.bfloat16 or torch.float32")
    m, n, k, split = (_count(cells, name) or 0 for name in ("M", "N", "K", "split"))
    where = cells.get("chip") or None, _count(cells, "cu_count"), cells["binary_path"]
    name = cells.get("kernel_name") or None
    return Row(line, *where, name, m, n, k, split, bias in ("true", "1"), dtype)


def _column_names(header: list[str]) -> list[str]:
    spelling = {name.lower(): name for name in _COLUMNS}
    names = [spelling.get(name.lower(), name) for name in map(str.strip, header)]
    if missing := [name for name in _REQUIRED if name not in names]:
        wanted = f"the first line should name {', '.join(_REQUIRED)}, separated by commas"
        raise ValueError(f"there is no column {missing[0]}; {wanted}")
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise ValueError(f"two columns are named {repeated[0]}; rename or remove one")
    if unknown := [name for name in names if name and name not in _COLUMNS]:
        warn_once("ignoring the columns %.200s; those that are read are %s", unknown, ", ".join(_COLUMNS))
    return names


def read_table(path: Path) -> tuple[list[Row], list[float | None]]:
    """The rows of a CSV file, and the `measured_us` of each, if it has one."""
    rows: list[Row] = []
    measured: list[float | None] = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        try:
            names = _column_names(next(reader, []))
            for values in filter(lambda values: "".join(values).strip(), reader):
                if len(values) != len(names):
                    raise ValueError(f"it has {len(values)} cells, and the header has {len(names)}")
                if len(rows) == MAX_ROWS:
                    raise ValueError(f"the limit is {MAX_ROWS} rows")
                cells = dict(zip(names, map(str.strip, values), strict=True))
                rows.append(_row(reader.line_num, cells))
                measured.append(_number(cells, "measured_us") or None)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {max(reader.line_num, 1)}: {error}") from None
    return rows, measured


def profile_row(row: Row, checkout: Path) -> Profiled:
    try:
        sizes = row.M, row.N, row.K
        launch = gemm_launch(
            checkout, row.binary_path, *sizes, split=row.split, bias=row.bias, out_dtype=row.outdtype
        )
        if not launch.path.is_file():
            raise ValueError(f"there is no file {str(launch.path)!r}; --binaries should be AITER's checkout")
        given = launch.path, row.kernel_name, launch.grid, launch.block, launch.kernarg
        profile = profile_code_object(
            *given, buffers=launch.buffers, chip=row.chip, compute_units=row.cu_count
        )
    except (ValueError, EmulationError) as error:
        raise ValueError(f"line {row.line}: {error}") from None
    tensor_bytes = sum(each.nbytes for each in launch.buffers.values())
    return Profiled(profile, tensor_bytes, launch.buffers["out"].nbytes * launch.clears_output)


def profile_rows(
    rows: Sequence[Row], checkout: Path, progress: Callable[[str], None]
) -> Iterator[tuple[int, Profiled]]:
    """Each row's index and profile. They come binary by binary, so that each is translated once."""
    by_binary: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        by_binary.setdefault(row.binary_path, []).append(index)
    for number, (binary, indices) in enumerate(by_binary.items(), 1):
        progress(f"tracing {binary!r} ({number} of {len(by_binary)})")
        yield from ((index, profile_row(rows[index], checkout)) for index in indices)


def errors_of(estimated: ArrayLike, measured: ArrayLike) -> tuple[float, float]:
    """The median and the 90th percentile of the errors, as shares of the measured times."""
    median, worst = np.percentile(np.abs(np.divide(estimated, measured) - 1), [50, 90])
    return float(median), float(worst)
