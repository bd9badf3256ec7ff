import itertools
import threading

import pytest

from maskrcnn_benchmark.utils.threads import thread_map


def test_results_keep_their_order_when_a_later_one_is_ready_first():
    second_done = threading.Event()

    def work(number):
        assert number or second_done.wait(10)
        second_done.set()
        return -number

    assert list(thread_map(work, range(40), 2)) == [-number for number in range(40)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_input_is_read_only_until_an_error(workers):
    numbers = itertools.count(-3)
    with pytest.raises(ZeroDivisionError):
        list(thread_map(lambda number: 1 / number, numbers, workers))
    assert next(numbers) < 20
