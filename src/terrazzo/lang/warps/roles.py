"""Warp roles: parts of a workgroup that each run their own function, as if each were a workgroup."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import Diverged, open_control
from terrazzo.lang.core.promotion import is_power_of_two
from terrazzo.lang.core.values import describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.grid import WARPGROUP
from terrazzo.lang.ops.instructions import checked_number
from terrazzo.lang.warps.mbarriers import require_tma

MAX_ROLES = 15  # each takes a named barrier
_FEWEST_REGISTERS, _MOST_REGISTERS, _REGISTER_STEP = 24, 256, 8


class Team(NamedTuple):
    """A role's place in its workgroup. Roles count from 1."""

    number: int
    first: int
    threads: int
    registers: int | None

    @property
    def warpgroups(self) -> range:
        return range(self.first // WARPGROUP, (self.first + self.threads - 1) // WARPGROUP + 1)


class Role:
    """`function(*arguments)`, for `threads` of a workgroup: a power of two, and whole waves.

    `registers` is how many each of them may use: a multiple of 8, from 24 to 256. What one role gives up,
    another can take. Roles that share a warpgroup, which is 128 threads, need the same number.
    """

    def __init__(self, function: Any, *arguments: Any, threads: int, registers: int | None = None) -> None:
        require_tma("a tz.Role")
        if not getattr(function, "traceable", False):
            raise CompileError(f"a role runs a @tz.function, not {describe(function)}")
        target = current().target
        if not is_power_of_two(checked_number("threads", threads, target.wave_size, target.threads)):
            raise CompileError(f"threads is {threads}; it should be a power of two")
        if registers is not None and (
            checked_number("registers", registers, _FEWEST_REGISTERS, _MOST_REGISTERS) % _REGISTER_STEP
        ):
            raise CompileError(f"registers is {registers}; it should be a multiple of {_REGISTER_STEP}")
        self.function, self.arguments, self.threads, self.registers = function, arguments, threads, registers


def _teams(roles: Sequence[Role]) -> list[Team]:
    teams, end, threads = [], 0, current().target.threads
    for number, role in enumerate(roles, 1):
        first = end + -end % min(role.threads, WARPGROUP)
        teams.append(Team(number, first, role.threads, role.registers))
        end = first + role.threads
    if end > threads:
        raise CompileError(
            f"the roles take {end} threads, with the gaps that align them, and the workgroup has {threads}; "
            "change tz.set_workgroup"
        )
    return teams


def _check_registers(teams: Sequence[Team]) -> None:
    """A role that asks for more than the others give up would wait for ever."""
    target, asked = current().target, dict[int, int | None]()
    for team in teams:
        if any(asked.setdefault(each, team.registers) != team.registers for each in team.warpgroups):
            raise CompileError(f"roles that share a warpgroup of {WARPGROUP} threads need the same registers")
    if any(asked.values()):
        if target.threads % WARPGROUP:
            raise CompileError(f"roles with registers need a workgroup of whole warpgroups, of {WARPGROUP}")
        start, count = target.registers_at_launch(), target.threads // WARPGROUP
        if (total := sum(asked.get(each) or start for each in range(count))) > start * count:
            raise CompileError(
                f"the registers of the {count} warpgroups add up to {total}; the most is {start * count}"
            )


def run_roles(*roles: Role) -> None:
    """Splits the workgroup into roles, as a kernel's last statement. Threads that are left over do nothing.

    In a role, thread and wave indices, `tz.target().threads`, tiles and `tz.barrier` are the role's own.
    The roles follow each other, each from a multiple of its size or of 128 threads.
    """
    require_tma("tz.run_roles")
    builder = current()
    if builder.role is not None:
        raise CompileError("a role cannot be split into roles; list them all in one tz.run_roles")
    if not 1 <= len(roles) <= MAX_ROLES or not all(isinstance(each, Role) for each in roles):
        raise CompileError(f"tz.run_roles takes 1 to {MAX_ROLES} of tz.Role, not {describe(roles)}")
    _check_registers(teams := _teams(roles))
    target, asked = builder.target, builder.threads_asked
    for role, team in zip(roles, teams, strict=True):
        join = open_control("scope", {})
        join.op.attrs["role"] = builder.role = team
        builder.target, builder.threads_asked = target.with_workgroup(team.threads), None
        with builder.inside(join.op.blocks[0]):
            with suppress(Diverged):
                if role.function(*role.arguments) is not None:
                    raise CompileError("a role returns nothing; write its results to memory")
            if builder.block.is_terminated:
                raise CompileError("this role never returns")
            builder.emit("leave").target = join.op
        builder.open_edges.pop()
        builder.target, builder.threads_asked, builder.role = target, asked, None
