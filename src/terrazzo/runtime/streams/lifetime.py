"""Waits for every stream: when asked, and before Python exits."""

import atexit
import sys
import traceback

from terrazzo.runtime import loader
from terrazzo.runtime.failures import raise_first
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
                if stream.status == native.FORKED:
                    stream.failed_ticket = 0
            failures = wait_for_streams()
        while queues.unsettled:  # queued functions may have queued more
            failures += wait_for_streams()
        raise_first(failures)
    except KeyboardInterrupt:
        loader.immortal(list(queues.unsettled))  # the threads still use their tensors
    except BaseException as error:
        print("terrazzo: work on a stream failed, and no call was left to raise it in:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))
