"""The ways in which runtimes with compute, upload and download streams have gone wrong.

Those that need a driver, such as taking pageable memory for pinned, are also in mock_gpus/checks.py.
"""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from runtime.gpu_checks import add
from runtime.processes import run, write_script

import terrazzo as tz
from terrazzo.host import runtime
from terrazzo.runtime.streams.cpu import wait_for_native_streams

POINTER, SIZE = ctypes.c_void_p, ctypes.c_int64
# As native/runtime.h declares them to C.
api = runtime.Functions(
    stream_create=(POINTER,),
    stream_destroy=(None, POINTER),
    stream_copy=(ctypes.c_int32, POINTER, POINTER, POINTER, SIZE),
    stream_fill=(ctypes.c_int32, POINTER, POINTER, ctypes.c_uint32, SIZE),
    stream_position=(SIZE, POINTER),
    stream_wait_briefly=(ctypes.c_bool, POINTER, SIZE),
    stream_wait_event=(ctypes.c_int32, POINTER, POINTER),
    event_record=(None, POINTER, POINTER),
    allocate=(POINTER, POINTER, SIZE),
    free=(None, POINTER, POINTER),
    trim=(None, SIZE),
    memory_usage=(None, POINTER, POINTER),
)


def filled(value, size=200):
    return np.full(size, value, np.float32)


def test_blocked_callbacks_starve_no_other_stream(hold):
    blocked, free, out = [tz.Stream() for _ in range(20)], tz.Stream(), filled(0)
    for stream in blocked:
        hold(stream)
    free.call(partial(out.fill, 1))
    free.synchronize()
    assert out.all() and not any(stream.query() for stream in blocked)


@pytest.mark.parametrize("wait", [tz.Stream.synchronize, lambda stream: tz.synchronize()])
def test_a_callback_cannot_wait_for_its_own_stream(wait):
    stream = tz.Stream()
    stream.call(partial(wait, stream))
    with pytest.raises(RuntimeError, match="cannot wait for a stream"):
        stream.synchronize()


@pytest.mark.parametrize("has_run", [False, True])
def test_the_host_overwrites_the_source_of_a_queued_copy(has_run):
    stream, source = tz.Stream(), filled(1)
    with pytest.raises(tz.RaceError, match=r"(?s)the host changed.*copy reads source"), tz.check_streams():
        stream.copy(filled(0), source)
        if has_run:
            wait_for_native_streams()  # unseen by the checker, as luck would be
        source[7] = 2


def test_threads_make_and_drop_events_at_once():
    producer = tz.Stream()

    def relay(number):
        consumer, middle, results = tz.Stream(), filled(0), np.zeros((50, 200), np.float32)
        for turn, row in enumerate(results):
            producer.wait(consumer.record())
            producer.copy(middle, filled(number + turn))
            consumer.wait(producer.record())
            consumer.copy(row, middle)
        consumer.synchronize()
        return np.equal(results.T, number + np.arange(50)).all()

    with tz.check_streams(), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(relay, range(4)))


def test_staging_memory_outlives_its_stream_and_its_user(hold):
    stream, out = tz.Stream(), filled(0)
    staging, release = stream.staging(200, np.float32), hold(stream)
    staging[:] = 5
    stream.copy(out, staging)
    del stream, staging
    api.trim(0)
    tz.Stream().staging(200, np.float32)[:] = -1
    release()
    tz.synchronize()
    assert (out == 5).all()


def test_shutdown_drops_no_work_and_does_not_hang(tmp_path):
    body = """
        import atexit
        atexit.register(lambda: late.call(lambda: print("late")))  # runs after Terrazzo's own
        late, first, second, busy = (tz.Stream() for _ in range(4))
        counts = np.zeros(1000, np.int32)

        def never_stop():
            while True:
                busy.call(lambda: time.sleep(0.002))
                time.sleep(0.001)

        threading.Thread(target=never_stop, daemon=True).start()
        first.call(lambda: time.sleep(0.2))
        with first:
            for _ in range(50):
                count[1000](counts)
        second.wait(first)
        second.call(lambda: first.call(lambda: (time.sleep(0.05), print(counts.min()))))
        del second
    """
    assert run(write_script(tmp_path, body)) == ["50", "late"]


@pytest.mark.parametrize("fate", ["dropped", "recorded again"])
def test_an_event_goes_straight_after_a_wait_for_it(fate, hold):
    upload, compute, buffer, out = tz.Stream(), tz.Stream(), filled(0), filled(0)
    release = hold(upload)
    upload.copy(buffer, filled(3))
    compute.wait(event := upload.record())
    if fate == "recorded again":
        tz.Stream().record(event)
    del event
    compute.copy(out, buffer)
    assert not api.stream_wait_briefly(compute._queue.address, compute._queue.position())
    release()
    compute.synchronize()
    assert (out == 3).all()


def test_c_destroys_an_event_straight_after_a_wait_for_it(hold):
    upload, event = tz.Stream(), (SIZE * 2)()
    release, compute, words = hold(upload), api.stream_create(), filled(0, 2)
    api.stream_fill(upload._queue.address, words.ctypes.data, 0x40400000, 4)
    api.event_record(event, upload._queue.address)
    api.stream_wait_event(compute, event)
    ctypes.memset(event, 0, 16)
    api.stream_copy(compute, words.ctypes.data + 4, words.ctypes.data, 4)
    assert not api.stream_wait_briefly(compute, api.stream_position(compute))
    release()
    api.stream_destroy(compute)
    assert (words == 3).all()


def test_a_wait_in_the_wrong_direction():
    upload, compute, block = tz.Stream(name="upload"), tz.Stream(name="compute"), filled(1)
    with pytest.raises(tz.RaceError, match="upload should wait for compute"), tz.check_streams():
        with compute:
            add[1](block, block, filled(0))
        compute.wait(upload)
        upload.copy(block, filled(2))


def test_the_source_of_a_download_lives_until_the_copy_has_run(hold):
    download, source, out = tz.Stream(), filled(4), filled(0)
    release, alive = hold(download), weakref.ref(source)
    download.copy(out, source)
    del source
    assert alive() is not None
    release()
    download.synchronize()
    assert alive() is None and (out == 4).all()


def test_separate_blocks_are_never_merged():
    def usage():
        api.memory_usage(ctypes.byref(in_use := ctypes.c_int64()), ctypes.byref(cached := ctypes.c_int64()))
        return in_use.value, cached.value

    stream = tz.Stream()
    tz.synchronize()
    halves = [stream.empty(4096, tz.uint8) for _ in range(2)]
    addresses = {each.ctypes.data for each in halves}
    api.trim(0)
    del halves
    in_use, cached = usage()
    whole = stream.empty(8192, tz.uint8)
    assert whole.ctypes.data not in addresses and usage() == (in_use + 8192, cached)
    assert stream.empty(4096, tz.uint8).ctypes.data in addresses


def test_callers_that_share_a_stream_share_no_job():
    stream = tz.Stream()

    def upload(number):
        results = np.zeros((30, 5000), np.float32)
        for row in results:
            staging = stream.staging(5000, np.float32)
            staging[:] = number
            stream.copy(row, staging)
        stream.synchronize()
        return (results == number).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(upload, range(1, 5)))


def test_memory_is_reclaimed_whichever_stream_ends_first(hold):
    slow, quick, addresses = tz.Stream(), tz.Stream(), []
    hold(slow)
    for stream in (slow, quick):
        staging = stream.staging(55_555, tz.uint8)
        addresses.append(staging.ctypes.data)
        stream.copy(np.empty(55_555, np.uint8), staging)
    del staging
    quick.synchronize()
    again = [quick.staging(55_555, tz.uint8) for _ in range(3)]
    assert {each.ctypes.data for each in again} & set(addresses) == {addresses[1]}


def test_c_reuses_a_block_only_in_stream_order(hold):
    slow, quick = tz.Stream(), tz.Stream()
    release, ours, theirs = hold(slow), slow._queue.address, quick._queue.address
    api.free(ours, block := api.allocate(ours, 33_333))
    other, again = api.allocate(theirs, 33_333), api.allocate(ours, 33_333)
    assert other != block == again
    api.free(None, other)
    api.free(ours, block)
    release()
    slow.synchronize()
    assert api.allocate(theirs, 33_333) == block
    api.free(None, block)
