"""Waits for every stream: when asked, and before Python exits."""

import atexit
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable

from terrazzo.host.failures import raise_first
from terrazzo.runtime.jit import loader
from terrazzo.runtime.streams import native, queues


def wait_for_streams() -> list[BaseException]:
    """Gives their failures."""
    queues.refuse_in_queued_function("wait for a stream")
    failures = []
    # Idle ones too: a checker has to hear that the host now comes after them.
    for queue in dict.fromkeys([*queues.unsettled, *queues.all_queues]):
        failures += queues.wait_on_host(queue.record())
    if native.is_built():
        _wait_for_native_streams()
        native.native().trim(native.KEPT_BYTES)
    return failures


def _wait_for_native_streams() -> None:
    """They include those that C made."""
    for stream in native.native().streams():
        ticket = stream.submitted
        while not native.native().wait_briefly(stream.address(), ticket):
            pass


@atexit.register
def _finish() -> None:
    queues.is_exiting = True
    try:
        failures = []
        if native.is_built():
            # A forked child need not hear that its parent's work was not its own.
            for stream in native.native().streams():
                if stream.failure_count and stream.failures[0].status == native.FORKED:
                    native.native().take_error(stream.address(), native.NEVER, native.message_buffer())
        # Queued functions may queue more. Other threads wait for their own by now, and may never stop.
        has_more = True
        while has_more:
            queues.is_queueing_at_exit = False
            failures += wait_for_streams()
            has_more = queues.is_queueing_at_exit
        raise_first(failures)
    except KeyboardInterrupt:
        loader.immortal(list(queues.unsettled))  # the threads still use their tensors
    except BaseException as error:
        print("terrazzo: work on a stream failed, and no call was left to raise it in:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))


def _finish_with_worker(finish: Callable[[], None]) -> None:
    """A worker of `multiprocessing` may end in `os._exit`, which skips `atexit`."""
    multiprocessing.util.Finalize(None, finish, exitpriority=sys.maxsize)


multiprocessing.util.register_after_fork(_finish, _finish_with_worker)
if multiprocessing.parent_process() is not None:
    _finish_with_worker(_finish)
