"""Lowers warp roles. Each is cut out as a kernel of its own size, expanded, and put back behind a branch.

So no other pass knows of roles. What is put back has the attribute `role` wherever its threads matter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import cast, is_power_of_two
from terrazzo.lang.core.values import perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import WARPGROUP, wave_id
from terrazzo.lang.warps.roles import Team
from terrazzo.passes.rewriting import Rewriter, cloned, tiles_of

# What a role computes again for itself, so that its passes know as much of the values as the kernel's would.
_REPEATABLE = {"const", "offset", "address", "alloc", "program_id", "num_programs"}
_OF_A_TEAM = {"thread_id", "wave_id", "elect", "barrier", "alloc"}


def _cut_out(scope: Op, kernel: Function, outside: list[Op]) -> Function:
    """Return a role as a kernel, and turn its scope into a `role` that takes that kernel's arguments."""
    inside = list(scope.blocks[0].walk())
    for op in inside:
        if op.name == "barrier" and op.attrs["scope"] == "cluster":
            raise CompileError("a role cannot wait for its whole cluster; use tz.mbarriers", op.location)
    own = {var for op in inside for var in (*op.results, *(op.receivers if op.blocks else ()))}
    needed = dict.fromkeys(var for op in inside for var in op.operands if var not in own)
    repeated: list[Op] = []
    for op in reversed(outside):
        if (op.name in _REPEATABLE or SPECS[op.name].is_elementwise) and op.result in needed:
            repeated.insert(0, op)
            needed |= dict.fromkeys(op.operands)
    copies: dict[Var, Var] = {}
    ops = [cloned(op, copies) for op in repeated]
    arrays = [op.result for op in repeated if op.name == "alloc"]
    params = [*dict.fromkeys([*kernel.body.params, *(var for var in needed if var not in copies), *arrays])]
    if any(var.type.is_tile for var in needed):
        raise CompileError("a role cannot take a tile; pass it through shared memory", scope.location)
    for array in arrays:
        copy = next(op for op in ops if op.results == [copies[array]])
        copy.attrs["parameter"] = params.index(array)
    ops += [cloned(scope, copies), Op("return", location=scope.location)]
    team = ops[-2].attrs.pop("role")
    scope.name, scope.operands, scope.blocks = "role", params, []
    return replace(kernel, body=Block(list(params), ops), threads=team.threads, report={}, remarks=[])


def cut_out_roles(kernel: Function) -> dict[Team, Function]:
    """Replace each role's scope in a kernel by a `role` operation, and return the roles as kernels."""
    ops = list(kernel.body.walk())
    scopes = [op for op in ops if "role" in op.attrs]
    before = ops[: ops.index(scopes[0])] if scopes else ops
    if not is_power_of_two(kernel.threads):
        for op in before:
            if tiles_of([op]) or op.name in ("shuffle", "pipeline"):
                raise CompileError(
                    f"a workgroup of {kernel.threads} threads, which is no power of two, has tiles, shuffles "
                    "and pipelines only inside the roles of tz.run_roles",
                    op.location,
                )
    roles = {scope.attrs["role"]: _cut_out(scope, kernel, before) for scope in scopes}
    for number, op in enumerate(list(kernel.body.walk())[len(before) :], 1):
        if op.name not in ("leave", "return") and (op.name != "role" or op.attrs["role"].number != number):
            raise CompileError("tz.run_roles should be the last thing that a kernel does", op.location)
    return roles


class RoleSplicer(Rewriter):
    """Puts the expanded roles back in their kernel, each behind a test of the wave's index."""

    def __init__(self, kernel: Function, target: Target, roles: dict[Team, Function]) -> None:
        super().__init__(kernel, target)
        self.roles, self.waiting = roles, list[Op]()

    def handle(self, op: Op) -> None:
        if op.name != "role":
            return self.keep(op)
        self.waiting.append(op)
        if len(self.waiting) < len(self.roles):
            return None
        self.wave = cast(wave_id(), int32)
        arms = []
        # All the waves of a warpgroup, idle ones too, have to change their registers in one instruction.
        for registers, group in groupby(self.waiting, lambda each: each.attrs["role"].registers):
            ops = list(group)
            first, last = ops[0].attrs["role"], ops[-1].attrs["role"]
            threads = range(first.warpgroups.start * WARPGROUP, last.warpgroups.stop * WARPGROUP)
            arms.append((threads, partial(self.warpgroups, registers, ops)))
        return self.dispatch(arms)

    def dispatch(self, arms: Sequence[tuple[range, Callable[[], None]]]) -> None:
        if arms:
            (threads, run), size = arms[0], self.target.wave_size
            is_inside = (self.wave >= threads.start // size) & (self.wave < threads.stop // size)
            branch(is_inside, run, partial(self.dispatch, arms[1:]))

    def warpgroups(self, registers: int | None, ops: list[Op]) -> None:
        if registers is not None:
            perform("set_registers", count=registers)
        teams = [(op, op.attrs["role"]) for op in ops]
        self.dispatch([(range(t.first, t.first + t.threads), partial(self.splice, op)) for op, t in teams])

    def splice(self, op: Op) -> None:
        team, kernel = op.attrs["role"], self.function
        role = self.roles[team]
        passed = dict(zip(role.body.params, op.operands, strict=True))
        for each in role.body.walk():
            each.operands = [passed.get(var, var) for var in each.operands]
            if "parameter" in each.attrs:
                each.name, each.operands, each.attrs = "bitcast", [op.operands[each.attrs["parameter"]]], {}
            elif each.name in _OF_A_TEAM:
                each.attrs["role"] = team
        current().block.ops += [each for each in role.body.ops if each.name != "return"]
        kernel.remarks += role.remarks
        for name, figure in role.report.items():
            so_far = kernel.report.get(name, 0)
            kernel.report[name] = so_far + figure if name == "conversions" else max(so_far, figure)
