import threading

import pytest

import terrazzo as tz


@pytest.fixture
def hold():
    """`hold(stream)` stops a stream until the function that it gives is called, so no test needs a sleep."""
    gates = []

    def hold(stream):
        gates.append(gate := threading.Event())
        stream.call(lambda: gate.wait(120))
        return gate.set

    yield hold
    for gate in gates:
        gate.set()
    tz.synchronize()
