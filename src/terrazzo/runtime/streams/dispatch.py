"""Sends work to the current stream, or runs it here."""

from __future__ import annotations

from terrazzo.host.scopes import current_scope
from terrazzo.runtime.streams.queues import announce, remember
from terrazzo.runtime.streams.work import Run, Work, run_here


def submit(work: Work) -> None:
    queue = current_scope.get().queue
    if queue is not None:
        if work.place != queue.place:
            raise ValueError(
                f"the tensors of {work.name} are on {work.place or 'the CPU'}, but {queue.name} is on "
                f"{queue.place or 'the CPU'}; they should be on one device"
            )
        queue.run(work)
        return
    announce(step := Run(None, work))
    if work.place is None:
        run_here(work)
    else:
        from terrazzo.runtime.gpus.queues import issue_outside_streams

        issue_outside_streams(work)
    remember(step)
