"""Descriptions of number formats and quantisation schemes."""

from terrazzo.formats.dtypes import DType
from terrazzo.formats.schemes import SCHEMES, Scheme, get_scheme

__all__ = ["SCHEMES", "DType", "Scheme", "get_scheme"]
