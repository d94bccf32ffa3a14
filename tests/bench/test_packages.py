from terrazzo.bench.packages import thread_count
from terrazzo.host import threads


def test_a_thread_count_that_was_never_chosen_is_not_left_chosen():
    with threads.keeping_num_threads():
        threads._chosen().value = 0
        with thread_count(1):
            assert threads.get_num_threads() == 1
        assert threads._chosen().value == 0
