"""Ctrl-C at a chosen point, without a signal or a timer."""

import sys
from inspect import CO_GENERATOR
from itertools import count


def interrupts(work, within=lambda code: True):
    """Runs `work` again and again, interrupted one point later each time, until it gets to its end.

    The points are those where Python handles a signal: on entering a function, and after a native call.
    It yields each `KeyboardInterrupt` with its traceback alive, as a notebook or an `except` block keeps it.
    """
    here = sys._getframe().f_code
    for point in count():
        left = point

        def profile(frame, event, argument):
            nonlocal left
            # Unlike a signal, an error from here would skip the handlers of a resumed generator.
            is_entry = event == "call" and not frame.f_code.co_flags & CO_GENERATOR
            if (is_entry or event == "c_return") and frame.f_code is not here and within(frame.f_code):
                left -= 1
                if left < 0:
                    raise KeyboardInterrupt

        hook, sys.unraisablehook = sys.unraisablehook, lambda swallowed: None  # as in a finaliser
        try:
            sys.setprofile(profile)
            try:
                work()
            finally:
                sys.setprofile(None)
                sys.unraisablehook = hook
        except KeyboardInterrupt as interrupt:
            yield interrupt
        else:
            if left >= 0:  # else a finaliser swallowed it
                assert point, "nothing was interrupted"
                return
