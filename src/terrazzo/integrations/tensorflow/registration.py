"""Hands the glue its programs and the table of ops, and registers a kernel for each op and dtype."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from importlib import import_module
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.host import runtime
from terrazzo.integrations.tensorflow.table import OPS, Op
from terrazzo.runtime.jit.specialization import Specialization

# The attributes that hold the dtypes of data. Others hold those of indices that are inputs, which may be any.
_TYPE_ATTRIBUTES = ("T", "dtype", "Tparams", "SrcT", "DstT", "type")
_GRADIENTS = ("grad", "delta", "value")


class _Compiled(ctypes.Structure):
    """`Compiled` in glue/calls.c."""

    _fields_ = (("name", c_char_p), ("dtype", c_int), ("entry", c_void_p))


class _Op(ctypes.Structure):
    """`Op` in glue/calls.h."""

    _fields_ = (
        ("name", c_char_p),
        ("family", c_void_p),
        ("variant", c_int64),
        ("type_attribute", c_char_p),
        ("attributes", c_char_p * 5),
        ("gradient", c_int64),
    )


def _ended(kind: Any, items: Sequence[Any]) -> Any:
    """Return a C array of the items, and then a null one."""
    return (kind * (len(items) + 1))(*items)


def _dtype_choices(tf: Any, definition: Any, op: Op) -> dict[bytes, list[int]]:
    """Return the dtypes that the device takes, for each type attribute that it limits."""
    choices = {}
    for attribute in definition.attr:
        if attribute.name in (*_TYPE_ATTRIBUTES, "output_type"):
            names = op.dtypes if attribute.name in _TYPE_ATTRIBUTES else ("int32", "int64")
            ours = [tf.as_dtype(name).as_datatype_enum for name in names]
            allowed = attribute.allowed_values.list.type or ours
            choices[attribute.name.encode()] = [dtype for dtype in ours if dtype in allowed]
    return choices


def register(tf: Any, glue: Any, programs: Mapping[tuple[str, DType], Specialization]) -> None:
    definitions = import_module("tensorflow.python.framework.op_def_registry")
    rows = []
    for name, op in OPS.items():
        definition = definitions.get(name)
        choices = _dtype_choices(tf, definition, op)
        handles = [each.name for each in definition.input_arg if each.type == tf.resource.as_datatype_enum]
        on_host = _ended(c_char_p, [each.encode() for each in (*op.on_host.split(), *handles)])
        for chosen in itertools.product(*choices.values()):
            glue.terrazzo_register(
                name.encode(), _ended(c_char_p, [*choices]), _ended(c_int, chosen), on_host
            )
        family = ctypes.cast(glue[f"terrazzo_family_{op.family}"], c_void_p)
        gradient = next((at for at, each in enumerate(definition.input_arg) if each.name in _GRADIENTS), -1)
        attributes = tuple(op.attributes.encode().split())
        rows.append(_Op(name.encode(), family, op.variant, next(iter(choices), None), attributes, gradient))
    compiled = [
        _Compiled(name.encode(), tf.as_dtype(dtype.name).as_datatype_enum, program.address)
        for (name, dtype), program in programs.items()
    ]
    glue.terrazzo_set_tables(*runtime.immortal((_ended(_Compiled, compiled), _ended(_Op, rows))))
