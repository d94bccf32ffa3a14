"""The IR's specification: each operation's semantics and type rule.

Control flow is structured. `if`, `loop` and `scope` hold blocks. A block ends by jumping to any operation
that encloses it: `leave` passes that operation's results, and `repeat` a loop's next parameters.
An operation that no jump leaves has the attribute `diverges`, and ends its block.

Tile operations exist only until the passes expand them. Pointers count in elements.
Float arithmetic that is `relaxed` may fuse into multiply-adds, and divide by multiplying with a reciprocal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import bool_, int32, int64
from terrazzo.ir.types import BOOL, INDEX, Type

Types = list[Type]
Attrs = dict[str, Any]
Rule = Callable[[Types, Types, Attrs], bool]

ATOMIC_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
ACQUIRING, RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")
ATOMIC_SCOPES = ("workgroup", "device", "system")


class Spec(NamedTuple):
    meaning: str
    rule: Rule  # of operand types, result types and attributes
    has_effects: bool = False
    is_elementwise: bool = False


def _alike(types: Types) -> bool:
    """Whether the types have one shape and layout. A layout that is not yet assigned agrees with any."""
    layouts = {type.layout for type in types} - {None}
    return len({(type.shape, type.is_tile, type.space) for type in types}) == 1 and len(layouts) <= 1


def same(*types: Type) -> bool:
    return _alike(list(types)) and len({type.dtype for type in types}) == 1


def _arithmetic(meaning: str, count: int, *kinds: str) -> Spec:
    def rule(ins: Types, outs: Types, attrs: Attrs) -> bool:
        dtype = outs[0].dtype
        computable = dtype.kind in kinds and not (dtype.is_float and dtype.bits < 32)
        return len(ins) == count and same(*ins, *outs) and computable

    return Spec(meaning, rule, is_elementwise=True)


def _comparison(meaning: str) -> Spec:
    def rule(ins: Types, outs: Types, attrs: Attrs) -> bool:
        return len(ins) == 2 and same(*ins) and _alike(ins + outs) and outs[0].dtype is bool_

    return Spec(meaning, rule, is_elementwise=True)


def _broadcasts(ins: Types, outs: Types, attrs: Attrs) -> bool:
    (source,), (result,) = ins, outs
    fits = source.is_scalar or all(a in (1, b) for a, b in zip(source.shape, result.shape, strict=True))
    return fits and source.dtype is result.dtype


def _along_axis(ins: Types, outs: Types, attrs: Attrs, *, removes: bool = False) -> bool:
    shape = tuple(size for axis, size in enumerate(ins[0].shape) if not removes or axis != attrs["axis"])
    return _alike(ins) and outs[0].shape == shape and outs[0].dtype is ins[attrs["part"]].dtype


def _differ_along(axis: int, *types: Type) -> bool:
    return len({(type.dtype, type.shape[:axis], type.shape[axis + 1 :]) for type in types}) == 1


def _slices(ins: Types, outs: Types, attrs: Attrs) -> bool:
    axis, start = attrs["axis"], attrs["start"]
    ends = start, start + attrs["step"] * (outs[0].shape[axis] - 1)
    return _differ_along(axis, *ins, *outs) and all(0 <= end < ins[0].shape[axis] for end in ends)


def _concatenates(ins: Types, outs: Types, attrs: Attrs) -> bool:
    axis = attrs["axis"]
    return _differ_along(axis, *ins, *outs) and sum(type.shape[axis] for type in ins) == outs[0].shape[axis]


def _takes(ins: Types, outs: Types, attrs: Attrs) -> bool:
    fits = _broadcasts(ins[1:], [outs[0].with_dtype(int32)], attrs)
    return fits and _differ_along(attrs["axis"], ins[0], outs[0])


def _multiplies(ins: Types, outs: Types, attrs: Attrs) -> bool:
    (*_, m, k), (*_, other_k, n) = ins[0].shape, ins[1].shape
    scales_fit = [scale.shape[0] for scale in ins[3:]] in ([], [m, n])
    return k == other_k and ins[2].shape == (*ins[0].shape[:-1], n) and same(ins[2], outs[0]) and scales_fit


def _accesses(pointer: Type, value: Type) -> bool:
    return pointer.is_pointer and pointer.dtype is value.dtype and not value.is_tile


def _accesses_part(ins: Types, outs: Types, attrs: Attrs) -> bool:
    return _accesses(ins[0], ins[4]) and ins[4].is_vector and ins[1:4] == [INDEX] * 3


def _scatters(ins: Types, outs: Types, attrs: Attrs) -> bool:
    pointer, offsets, mask, value = ins
    typed = offsets.dtype is int64 and mask.dtype is bool_
    return typed and _accesses(pointer, value) and _alike([offsets, mask, value])


def _accesses_buffer(pointer: Type, offset: Type, bound: Type, value: Type) -> bool:
    offsets = Type(int32), value.with_dtype(int32)
    return _accesses(pointer, value) and value.is_vector and offset in offsets and bound == Type(int32)


def _accesses_tile(pointer: Type, tile: Type, axes: Types) -> bool:
    indices_fit = all(
        index.dtype is int64 and index.shape in ((), (size,))
        for index, size in zip(axes[::3], tile.shape, strict=True)
    )
    return pointer.is_pointer and pointer.dtype is tile.dtype and indices_fit


def _launches(ins: Types, outs: Types, attrs: Attrs) -> bool:
    return ins == [INDEX] * 3 + [param.type for param in attrs["kernel"].body.params]


def _untyped(ins: Types, outs: Types, attrs: Attrs) -> bool:
    return not any(type.is_pointer for type in ins) and not outs


def _gives_index(ins: Types, outs: Types, attrs: Attrs) -> bool:
    return not ins and outs == [INDEX]


def _are_words(types: Types) -> bool:
    return all(type == Type(int32) for type in types)


def _on_mbarrier(meaning: str) -> Spec:
    return Spec(meaning, lambda i, o, a: i[0].space == "shared" and _are_words(i[1:]) and not o, True)


_INTEGERS = ("int", "uint")
_NUMBERS = (*_INTEGERS, "float")
_BITS = (*_INTEGERS, "bool")
# The functions that a CPU takes from the C library for float64, under these names.
EXPONENTIALS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "tanh", "erf")
TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan2")
LIBRARY_FUNCTIONS = (*EXPONENTIALS, *TRIGONOMETRY)

SPECS: dict[str, Spec] = {
    "const": Spec("`value` in every element, or a tuple of a vector's elements", lambda i, o, a: not i),
    "add": _arithmetic(
        "a + b; integers wrap, but not as signed or unsigned if the sum is `in_range`", 2, *_NUMBERS
    ),
    "sub": _arithmetic("a - b; integers wrap", 2, *_NUMBERS),
    "mul": _arithmetic("a * b; integers wrap", 2, *_NUMBERS),
    "div": _arithmetic("a / b; integers round to zero, and need a result that exists", 2, *_NUMBERS),
    "rem": _arithmetic("the remainder of `div`, with the sign of a", 2, *_NUMBERS),
    "min": _arithmetic("the smaller, or NaN if either is", 2, *_NUMBERS),
    "max": _arithmetic("the larger, or NaN if either is", 2, *_NUMBERS),
    # With `quiet`, these two are a GPU's bare instruction: it orders zeros, and may keep a signaling NaN.
    "minnum": _arithmetic("the smaller, or the other if one is NaN; of zeros, either", 2, "float"),
    "maxnum": _arithmetic("the larger, or the other if one is NaN; of zeros, either", 2, "float"),
    "and": _arithmetic("a & b", 2, *_BITS),
    "or": _arithmetic("a | b", 2, *_BITS),
    "xor": _arithmetic("a ^ b", 2, *_BITS),
    "shl": _arithmetic("a << b, for b below the width", 2, *_INTEGERS),
    "shr": _arithmetic("a >> b, for b below the width; signed types keep their sign", 2, *_INTEGERS),
    "fma": _arithmetic("a * b + c, rounded once where the target can", 3, "float"),
    **{
        name: _arithmetic(f"{name}(a)", 1, "float")
        for name in ("neg", "abs", "sqrt", "rsqrt", "floor", "ceil", "rint", "sigmoid")
    },
    **{
        name: _arithmetic(f"C's {name}", 2 if name in ("pow", "atan2") else 1, "float")
        for name in LIBRARY_FUNCTIONS
    },
    "box_muller": _arithmetic("sqrt(-2 log a) cos(2 pi (b - `phase`)), alike on every target", 2, "float"),
    "approximate": _arithmetic("the chip's `function` of a, with subnormals in and out as zero", 1, "float"),
    **{name: _comparison(f"a {name} b") for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "select": Spec(
        "b where a, else c; with `if_proven`, c is right too where a holds, and is taken unless a is known",
        lambda i, o, a: i[0].dtype is bool_ and _alike(i) and same(i[1], i[2], o[0]),
        is_elementwise=True,
    ),
    "cast": Spec(
        "the nearest value of another type; floats to integers truncate and saturate, integers wrap",
        lambda i, o, a: len(i) == 1 and _alike(i + o),
        is_elementwise=True,
    ),
    "bitcast": Spec(
        "the same bits as another type, or a pointer to another type",
        lambda i, o, a: (
            i[0].space == o[0].space
            and (i[0].is_pointer or i[0].size * i[0].dtype.bits == o[0].size * o[0].dtype.bits)
        ),
        is_elementwise=True,
    ),
    "broadcast": Spec("a scalar, or a tile's axes of size 1, repeated", _broadcasts),
    # Vectors
    "permute": Spec(
        "the elements at `indices` of a followed by b",
        lambda i, o, a: same(*i) and o[0].shape == (len(a["indices"]),) and max(a["indices"]) < 2 * i[0].size,
    ),
    "extract": Spec("element b of vector a", lambda i, o, a: i[0].is_vector and o == [Type(i[0].dtype)]),
    "insert": Spec("vector a with c at b", lambda i, o, a: o == [i[0]] and i[2] == Type(i[0].dtype)),
    "atom": Spec(
        "the instruction `atom`; a matrix atom needs the whole wave",
        lambda i, o, a: (*i, *o) == a["atom"].signature,
    ),
    # Tiles
    "iota": Spec("0, 1, 2, ...", lambda i, o, a: len(o[0].shape) == 1 and o[0].dtype is int64),
    "reshape": Spec("the same elements in row-major order", lambda i, o, a: i[0].size == o[0].size),
    "transpose": Spec(
        "axes reordered as `axes`", lambda i, o, a: o[0].shape == tuple(i[0].shape[n] for n in a["axes"])
    ),
    "slice": Spec("the elements at `start`, `start` + `step` and so on along `axis`", _slices),
    "concatenate": Spec("the operands end to end along `axis`", _concatenates),
    "take": Spec("a at the indices b, which broadcast, and which lie inside its `axis`", _takes),
    "map_atom": Spec(
        "`call` on each run of as many adjacent elements as it has lanes",
        lambda i, o, a: len({t.size / lanes for t, lanes in zip(i + o, a["call"].lanes, strict=True)}) == 1,
    ),
    "convert": Spec("the same tile in another layout", lambda i, o, a: same(i[0].with_layout(None), o[0])),
    # In these three, the operands are the fields of one tile's elements, and the result is field `part`.
    "reduce": Spec(
        "`combine` along `axis`, grouped as the type dictates: a commutative operation's name, or a Combiner",
        partial(_along_axis, removes=True),
    ),
    "scan": Spec("`reduce` of each prefix, from the end if `reverse`", _along_axis),
    "sort": Spec("integers in ascending, lexicographic order along `axis`", _along_axis),
    "dot": Spec(
        "a @ b + c on `atom`; d and e scale its rows and columns, on a scaled atom for each part of k; "
        "a `fast` one may sum with fewer bits; "
        "the matrices of a batch b each take an equal share of a's rows",
        _multiplies,
    ),
    "load_tile": Spec(
        "(pointer, fill, then for each axis: start or indices, extent, stride, then origin)",
        lambda i, o, a: _accesses_tile(i[0], o[0], i[2:-1]) and i[1] == Type(o[0].dtype),
    ),
    "store_tile": Spec(
        "as load_tile, with the tile in place of fill",
        lambda i, o, a: _accesses_tile(i[0], i[1], i[2:-1]),
        has_effects=True,
    ),
    "atomic_tile": Spec(
        "an `atomic` for each element; as store_tile, then what a compare_exchange expects; 0 where masked",
        lambda i, o, a: (
            _accesses_tile(i[0], i[1], i[2 : 2 + 3 * len(i[1].shape)])
            and same(i[1], *i[3 + 3 * len(i[1].shape) :], *o)
        ),
        has_effects=True,
    ),
    "stage_copy": Spec(
        "as load_tile, but by the asynchronous `atom` into `buffer`, whose pointer stands in place of fill",
        lambda i, o, a: i[0].space == "global" and i[1].space == "shared" and not o,
        has_effects=True,
    ),
    "stage_write": Spec(
        "tile b into `buffer` at shared pointer a, arranged for its readers; an `atom` copies what b loads",
        lambda i, o, a: i[0].space == "shared" and i[1].is_tile and i[0].dtype is i[1].dtype,
        has_effects=True,
    ),
    "stage_read": Spec(
        "the tile in `buffer`, at shared pointer a, which stays there until its last use",
        lambda i, o, a: i[0].space == "shared" and o[0].is_tile and i[0].dtype is o[0].dtype,
    ),
    "shared_matrix": Spec(
        "a dot's operand, which its warpgroup atom reads at shared pointer a, laid out as `matrix`",
        lambda i, o, a: i[0].space == "shared" and o[0].is_tile and i[0].dtype is o[0].dtype,
    ),
    # Warpgroup atoms
    "start_product": Spec(
        "(b's pointer, a's pointer or its vector for each step, any c): start the warpgroup's `product`; "
        "until it is awaited, only a further product may take its result",
        lambda i, o, a: i[0].space == "shared" and (i[-1:] == o or not a["product"].is_tied),
        has_effects=True,
    ),
    "await_products": Spec(
        "wait for all but the warpgroup's last `pending` products; gives back any a, the result of one",
        lambda i, o, a: i == o,
        has_effects=True,
    ),
    # Tensor memory, whose addresses are int32 columns
    "tensor_alloc": Spec("the first of `size` columns", lambda i, o, a: not i and _are_words(o)),
    "tensor_reserve": Spec(
        "as a wave, take `count` columns, and write the first to pointer a; the kernel takes at least "
        "`least_shared_bytes`",
        lambda i, o, a: i[0].space == "shared",
        True,
    ),
    "tensor_free": Spec("as that wave, give back the `count` columns from a", _untyped, True),
    "tensor_dot": Spec(
        "(a, b, column, whether to add, any pointers to a's and b's scales): start a @ b on `warpgroup`",
        lambda i, o, a: i[0].shape[1] == i[1].shape[0] and i[2:4] == [Type(int32), BOOL],
        has_effects=True,
    ),
    "tensor_product": Spec(
        "one thread's `tensor_dot` of `product`, with pointers for a and b, and last any columns for the "
        "scales; after a proxy fence if it `fences`",
        lambda i, o, a: i[0].space == i[1].space == "shared" and i[2:4] == [Type(int32), BOOL],
        has_effects=True,
    ),
    "tensor_read": Spec("the tile from column a on", lambda i, o, a: _are_words(i) and o[0].is_tile, True),
    "tensor_load": Spec(
        "as a whole wave: 16 rows of its quarter from `row` on, and columns from a on, held as the results "
        "of 16 by 8 matrix atoms side by side. Of a tile's loads, one `is_first` and one `is_last`",
        lambda i, o, a: _are_words(i) and o[0].is_vector,
        has_effects=True,
    ),
    # Memory
    "alloc": Spec(
        "`size` elements of shared or private memory, at a multiple of `align` bytes if that is given; "
        "all of a role's `transient` ones overlap, as do `pipelined` ones",
        lambda i, o, a: o[0].is_pointer,
    ),
    "workspace": Spec("a bytes that last until the program ends", lambda i, o, a: i == [INDEX], True),
    "offset": Spec(
        "pointer a, b elements on; `slices` marks b as where slices start",
        lambda i, o, a: i == [o[0], INDEX] and o[0].is_pointer,
    ),
    "rebase": Spec(
        "a pointer to address b, which is that of a tensor in the table that pointer a stands for",
        lambda i, o, a: i == [o[0], INDEX] and o[0].space == "global",
    ),
    "address": Spec(
        "where global pointer a points, in bytes", lambda i, o, a: i[0].is_pointer and o == [INDEX]
    ),
    "load": Spec(
        "a scalar, or adjacent elements; the address is a multiple of `align` bytes, if that is given; "
        "an `invariant` load reads an int64 that nothing writes; `by_all` threads at one address, if given",
        lambda i, o, a: _accesses(i[0], o[0]),
    ),
    "store": Spec("b to pointer a, with `align` as in load", lambda i, o, a: _accesses(*i), True),
    "copy": Spec(
        "the copy `atom`; if it is asynchronous, its writes land at some time before they are awaited",
        lambda i, o, a: (*i, *o) == a["atom"].signature,
        has_effects=True,
    ),
    "commit_copies": Spec("make one group of this thread's copies since the last group", _untyped, True),
    "await_copies": Spec("wait for all but this thread's last `pending` groups", _untyped, True),
    "pipeline": Spec(
        "(memory, then for each feed: pointer, rows, columns, stride): start the copies of `plan`; "
        "to copy by TMA, then for each feed: a map, and the row and the column in it at which the feed ends",
        lambda i, o, a: i[0].space == "shared" and (len(i) - 1) / len(a["plan"].feeds) in (4, 7),
        has_effects=True,
    ),
    "pipeline_next": Spec(
        "wait for the next tiles of the pipeline with memory a; gives their stage",
        lambda i, o, a: i[0].space == "shared" and o == [Type(int32)],
        has_effects=True,
    ),
    "load_matrix": Spec(
        "the wave's `atom`: each lane loads a run of shared memory, and the lanes exchange the elements",
        lambda i, o, a: _accesses(i[0], o[0]) and o[0].size * o[0].dtype.itemsize == a["atom"].run_bytes,
    ),
    "store_matrix": Spec(
        "the inverse of load_matrix: the lanes exchange the elements of b, and each stores a run to a",
        lambda i, o, a: _accesses(*i) and i[1].size * i[1].dtype.itemsize == a["atom"].run_bytes,
        has_effects=True,
    ),
    "load_part": Spec(
        "(pointer, stride, low, high, fill): lanes low..high from memory, the others from fill",
        lambda i, o, a: _accesses_part(i, o, a) and o == [i[4]],
    ),
    "store_part": Spec("(pointer, stride, low, high, values)", _accesses_part, True),
    "gather": Spec("(pointer, offsets, mask, fill)", lambda i, o, a: _scatters(i, o, a) and o == [i[3]]),
    "scatter": Spec("(pointer, offsets, mask, values)", _scatters, True),
    "load_buffer": Spec(
        "(pointer, offset, bound): the vector at `constant` + offset bytes, or zeros unless that sum, "
        "unsigned and unwrapped, is below the bound. With a vector of offsets, each element has its own",
        lambda i, o, a: _accesses_buffer(*i, *o),
    ),
    "store_buffer": Spec("as load_buffer, then the vector", lambda i, o, a: _accesses_buffer(*i), True),
    "atomic_buffer": Spec(
        "as store_buffer, but an atomic addition of one word, which fences order; gives the old value",
        lambda i, o, a: _accesses_buffer(*i) and o == i[3:] and i[1].is_scalar,
        has_effects=True,
    ),
    "prefetch": Spec("a hint, harmless at any address", lambda i, o, a: i[0].is_pointer, True),
    "atomic": Spec(
        "`combine` (or exchange, compare_exchange) into memory, with an `order` in a `scope`; "
        "gives the old value; takes a scalar, or an aligned pair of 16-bit floats",
        lambda i, o, a: _accesses(i[0], o[0]) and same(*i[1:], *o) and a["order"] in ATOMIC_ORDERS,
        has_effects=True,
    ),
    "fence": Spec(
        "the `order` in `scope` of the atomics beside it that are marked `is_fenced`", _untyped, True
    ),
    # TMA and mbarriers. A box's indices are those of its corner.
    "tensor_map": Spec(
        "(pointer, extents, strides but the last): a handle for copies of a `box`, until it is a parameter",
        lambda i, o, a: o == i[:1] and o[0].space == "global" and set(i[1:]) == {INDEX},
    ),
    "tma_load": Spec(
        "(map, shared pointer, mbarrier, mask, indices): start to copy a box, and take its bytes from those "
        "that the mbarrier expects; if it `is_multicast`, in each workgroup of the mask",
        lambda i, o, a: [t.space for t in i[:3]] == ["global", "shared", "shared"] and _are_words(i[3:]),
        has_effects=True,
    ),
    "tma_store": Spec(
        "(map, shared pointer, indices): start to copy a box to the tensor",
        lambda i, o, a: [t.space for t in i[:2]] == ["global", "shared"] and _are_words(i[2:]),
        has_effects=True,
    ),
    "commit_stores": Spec("make one group of this thread's TMA stores since the last group", _untyped, True),
    "await_stores": Spec("wait until all but its last `pending` groups have been read", _untyped, True),
    "proxy_fence": Spec(
        "order plain accesses to shared memory, or all `memory`, with asynchronous units'", _untyped, True
    ),
    "mbarrier_init": _on_mbarrier("start `count` mbarriers, whose phases each take `arrivals`"),
    "mbarrier_expect": _on_mbarrier(
        "keep the phase open for `bytes` more of TMA loads; if it `arrives`, this thread counts as an arrival"
    ),
    "mbarrier_track": _on_mbarrier("keep the phase open until this thread's copies so far have landed"),
    "mbarrier_arrive": _on_mbarrier(
        "arrive once for the whole wave, in each workgroup of the `scope`; if it `commits`, once the wave's "
        "tensor products are done, and after its plain accesses only if it `releases`"
    ),
    "mbarrier_wait": _on_mbarrier(
        "wait, as a whole wave, until the phase of parity b has completed; with `is_uniform`, a failure "
        "cannot leave it waiting"
    ),
    # The grid. With a `role`, the threads of that role stand for the workgroup.
    "role": Spec("the `role` that has been cut out, on these arguments", lambda i, o, a: not o, True),
    "set_registers": Spec("give each thread of the warpgroup `count` registers", _untyped, True),
    "elect": Spec("true in one thread, always the same; whole waves ask", lambda i, o, a: o == [BOOL], True),
    "program_id": Spec("this workgroup's index along `axis`", _gives_index),
    "num_programs": Spec("the grid's size along `axis`", _gives_index),
    "num_workers": Spec("how many workgroups can run at once", _gives_index),
    "thread_id": Spec("this thread's index in its workgroup", _gives_index),
    "wave_id": Spec("this wave's index in its workgroup", _gives_index),
    "shuffle": Spec("a as thread b holds it", lambda i, o, a: i == [o[0], INDEX], True),
    "wave_shuffle": Spec(
        "a as lane b, modulo the wave's size, holds it; that lane has to be here too. If b depends on the "
        "lane alone, `sources` may list it, with None where the result is unused, and up to the bits `alike`",
        lambda i, o, a: i == [o[0], Type(int32)],
    ),
    "barrier": Spec(
        "wait for the threads of the `scope` (workgroup or cluster), and for their accesses to `memory` "
        "(all or shared), but not for their copies; the `phase` is both, or arrive and later wait; "
        "one that `is_relaxed` publishes only new mbarriers",
        _untyped,
        has_effects=True,
    ),
    "hint": Spec("no effect but on the order of instructions: see `tz.schedule_fence`", _untyped, True),
    "launch": Spec("run `kernel` on (three grid sizes, arguments)", _launches, True),
    "print": Spec("show the operands between `parts`", lambda i, o, a: not o, True),
    # Control flow; the verifier checks the blocks and what jumps pass.
    "if": Spec("the first block where a, else the second", lambda i, o, a: i == [BOOL], True),
    "loop": Spec("the block, with the operands as its first parameters", lambda i, o, a: True, True),
    "scope": Spec("the block, once; with a `role`, for its threads alone", lambda i, o, a: not i, True),
    "leave": Spec("go on after the target", lambda i, o, a: not o, True),
    "repeat": Spec("run the target loop again", lambda i, o, a: not o, True),
    "return": Spec("end this thread, or the program", _untyped, True),
    "fail": Spec(
        "raise `error`, with the operands between `parts` as its message; `by_all` threads, if that is given",
        _untyped,
        True,
    ),
}
