from runtime.processes import run, start, write_script


def test_a_forked_child_has_working_streams_and_none_of_its_parents_work(tmp_path):
    body = """
        busy, unasked, idle, gate = tz.Stream(), tz.Stream(), tz.Stream(), threading.Event()
        counts = np.zeros((2, 1000), np.int32)
        with idle:
            count[1000](counts[0])
        idle.synchronize()
        for stream in (busy, unasked):
            stream.call(gate.wait)
        with busy:
            count[1000](counts[1])
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
            gate.set()
        else:
            try:
                busy.synchronize()
            except RuntimeError as error:
                print("forked" in str(error))
            for stream in (busy, idle, tz.Stream()):
                with stream:
                    count[1000](counts[0])
                stream.synchronize()
        busy.synchronize()
        print(*counts.max(axis=1))
    """
    assert run(write_script(tmp_path, body)) == ["True", "4", "0", "0", "1", "1"]


def test_a_failure_that_no_call_raised_is_printed_at_exit(tmp_path):
    output, errors = start(write_script(tmp_path, "tz.Stream().call(lambda: 1 / 0)")).communicate(timeout=180)
    assert "work on a stream failed" in errors and "ZeroDivisionError" in errors and not output


def test_a_worker_of_multiprocessing_runs_its_queued_work(tmp_path):
    body = """
        import multiprocessing

        def work():
            stream = tz.Stream()
            stream.call(lambda: time.sleep(0.05))
            stream.call(lambda: os.write(1, b"ran "))

        for _ in range(2):  # before the parent has loaded streams, and after
            (worker := multiprocessing.get_context("fork").Process(target=work)).start()
            worker.join()
            tz.Stream()
    """
    assert run(write_script(tmp_path, body)) == ["ran", "ran"]
