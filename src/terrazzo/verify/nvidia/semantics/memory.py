"""Loads, stores, fences, conversions of addresses, and `cp.async`."""

from typing import NamedTuple

from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.steps import Lanes
from terrazzo.verify.nvidia.native import blocks, control, memory, ordering, races, state
from terrazzo.verify.nvidia.native.state import GRANULE, READS, THREAD, WRITES
from terrazzo.verify.nvidia.operands import SPACES, WINDOWS, Address, Operands
from terrazzo.verify.nvidia.semantics.table import INTEGERS, UNTYPED, instruction
from terrazzo.verify.nvidia.syntax import BITS, Malformed, Register

_TYPES = f"b8 s8 u8 b128 {UNTYPED} {INTEGERS} f32 f64"
_SCOPES = dict.fromkeys(("cta", "cluster"), state.NARROW_SCOPE) | dict.fromkeys(
    ("gpu", "sys", "gl"), state.WIDE_SCOPE
)


class Order(NamedTuple):
    """An access's memory order and scope. A weak one has neither."""

    name: str = ""
    scope: int = 0

    @classmethod
    def of(cls, op: Operands, name: str) -> "Order":
        return cls(name, _SCOPES[op.take(*_SCOPES) or "gpu"]) if name not in ("", "weak") else cls()

    @property
    def kind(self) -> int:
        return state.STRONG * bool(self.name) | state.NARROW * (self.scope == state.NARROW_SCOPE)

    def after_read(self, op: Operands) -> None:
        if self.name:
            op.steps.do(control.poll)
        if self.name in ("acquire", "acq_rel"):
            op.steps.do(ordering.acquire_memory, self.scope, 0)

    def after_write(self, op: Operands) -> None:
        if self.name:
            op.steps.do(ordering.release_memory, self.scope, int(self.name not in ("release", "acq_rel")))


def access(address: Address, counts: Lanes, alignment: int, kind: int, queue: int, data: Lanes | int) -> None:
    writes = kind & WRITES or int(address.slack > 0)
    counts.steps.do(memory.locate, address.value, counts, alignment, address.space, writes, address.slack)
    counts.steps.do(races.track_lanes, counts, kind, queue, data)


class Blocks(NamedTuple):
    """Eight chunks for each of the first lanes. Eight lanes of `offsets` have theirs from its address."""

    address: Address
    is_present: Lanes
    offsets: Lanes
    swizzle: Lanes | None = None

    def locate(self) -> None:
        steps, (value, space, _) = self.offsets.steps, self.address
        swizzle = steps.constant(1) if self.swizzle is None else self.swizzle
        steps.do(blocks.locate_blocks, value, self.is_present, self.offsets, swizzle, space)

    def access(self, kind: int, queue: int) -> None:
        self.locate()
        self.offsets.steps.do(races.track_blocks, kind, queue)


def load(
    address: Address,
    counts: Lanes,
    size: int,
    kind: int = READS,
    queue: int = THREAD,
    alignment: int = 0,
) -> Lanes:
    """Loads `counts` bytes in each lane, and zeros up to `size`, which is at most a granule."""
    access(address, counts, alignment or size, kind, queue, 0)
    return counts.steps.make(transfers.load, counts, -(-size // 4), rows=-(-size // 4))


def store(
    address: Address, counts: Lanes, size: int, data: Lanes, kind: int = WRITES, queue: int = THREAD
) -> None:
    access(address, counts, size, kind, queue, data)


def _granules(op: Operands, address: Address, size: int) -> list[tuple[Address, int]]:
    """Splits an access of 32 bytes in two."""
    if size <= GRANULE:
        return [(address, size)]
    if size > 2 * GRANULE:
        raise Malformed("the vector is wider than 32 bytes")
    is_misaligned = (address.value.word(0) & size - 1 != 0) & op.active
    op.steps.fail_if(is_misaligned, "misaligned address", "lane {} is at no multiple of 32", op.steps.lane)
    return [(address, GRANULE), (address._replace(value=address.value + GRANULE), GRANULE)]


def vector_length(op: Operands) -> int:
    return int(op.take("v2", "v4", "v8")[1:] or 1)


@instruction("ld ldu")
def _load(op: Operands) -> None:
    order, space = Order.of(op, op.take("weak", "volatile", "relaxed", "acquire")), op.space()
    kind = order.kind | state.NONCOHERENT * bool(op.take("nc"))
    count, type, (d, a, *_) = vector_length(op), op.type(_TYPES), op.operands(2 + op.take_cache_hints())
    bits = BITS[type]
    whole = op.address(a, space)
    if (op.function, a) in op.storage.swapped:
        whole, kind = whole._replace(slack=3), kind | state.STRONG
    parts = _granules(op, whole, count * bits // 8)
    loaded = [load(address, op.active & size, size, kind) for address, size in parts]
    order.after_read(op)
    for at, register in enumerate(op.vector(d, count)):
        part, first = divmod(at * bits, 8 * GRANULE)
        word = loaded[part].word(first // 32)
        op.write(register, type, word >> first % 32 if first % 32 else word)


@instruction("st")
def _store(op: Operands) -> None:
    order, space = Order.of(op, op.take("weak", "volatile", "relaxed", "release")), op.space()
    count, type, (a, b, *_) = vector_length(op), op.type(_TYPES), op.operands(2 + op.take_cache_hints())
    data = op.side_by_side(op.vector(b, count), type)
    for at, (address, size) in enumerate(_granules(op, op.address(a, space), count * BITS[type] // 8)):
        store(address, op.active & size, size, data.word(4 * at), WRITES | order.kind)
    order.after_write(op)


@instruction("fence membar")
def _fence(op: Operands) -> None:
    op.take("sc", "acq_rel", "acquire", "release")
    op.steps.do(ordering.acquire_memory, _SCOPES[op.need(*_SCOPES)], 1)


@instruction("cvta")
def _convert_address(op: Operands) -> None:
    is_from_generic, name = op.take("to"), op.need(*SPACES)
    type, (d, a) = op.type("u64"), op.operands(2)
    address, space = op.bits(a, type), SPACES[name]
    if name == "param":  # Its addresses fit in 32 bits on the chip, so a kernel may keep no more.
        image = Lanes(op.steps, state.IMAGE, "u64")
        op.write(d, type, image + (address.word(0) - image.word(0)).to("u64"))
    elif is_from_generic:
        op.write(d, type, address.word(0).to("u64") if space in WINDOWS else address)
    else:
        op.write(d, type, op.generic(address, space))


@instruction("isspacep")
def _is_in_space(op: Operands) -> None:
    name, (d, a) = op.need("global", "local", "shared", "shared::cta", "shared::cluster"), op.operands(2)
    address, space = op.bits(a, "u64"), SPACES[name]
    is_inside = (
        address.word(1) == WINDOWS[space] if space in WINDOWS else address.word(1) < state.SHARED_WINDOW
    )
    if space == state.SHARED:
        is_inside &= address.word(0) >> state.RANK_SHIFT == Lanes(op.steps, state.RANK)
    op.write(d, "pred", is_inside)


@instruction("prefetch prefetchu")
def _prefetch(op: Operands) -> None:
    """A prefetch changes nothing, and no address makes it fault."""
    op.take("L1", "L2", "tensormap")
    op.take_cache_hints()
    op.address(op.operands(1)[0], op.space())


@instruction("createpolicy.fractional")
def _create_policy(op: Operands) -> None:
    op.take_cache_hints()
    op.write(op.operands(1, 2)[0], op.type("b64"), op.steps.constant(0, "u64"))


@instruction("cp.async.ca cp.async.cg")
def _copy(op: Operands) -> None:
    spaces, has_policy = (op.need("shared", "shared::cta"), op.need("global")), op.take_cache_hints()
    to, source, whole, *rest = op.operands(3 + has_policy, 4 + has_policy)
    if (size := op.immediate(whole)) not in ((16,) if op.name.endswith("cg") else (4, 8, 16)):
        raise Malformed(f"{op.name} cannot copy {size} bytes")
    counts = wanted = op.active & size
    if len(rest) > has_policy:
        if isinstance(found := op.find(rest[0]), Register) and found.type == "pred":
            wanted = counts & ~op.read(rest[0], "pred")
        else:
            wanted = op.read(rest[0], "u32") & op.active
            op.steps.fail_if(wanted > size, "wild address", f"it reads {{}} bytes, to copy {size}", wanted)
    data = load(op.address(source, spaces[1]), wanted, size, queue=state.COPY)
    store(op.address(to, spaces[0]), counts, size, data, queue=state.COPY)


@instruction("cp.async.commit_group cp.async.wait_group cp.async.wait_all")
def _group_copies(op: Operands) -> None:
    if not op.name.endswith("wait_group"):
        op.steps.do(ordering.commit, state.COPY)
    if not op.name.endswith("commit_group"):
        pending = op.immediate(op.operands(1)[0]) if op.name.endswith("group") else 0
        op.steps.do(ordering.retire, state.COPY, pending)
