import os
import threading

import pytest

from tb_layerview._core.parallel import in_parallel


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)


def test_results_keep_the_order_of_the_items():
    both = threading.Barrier(2, timeout=60)

    def negated(item):
        both.wait()
        return -item

    assert in_parallel(negated, range(6)) == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize("on_the_callers_thread", [True, False])
def test_a_fault_on_any_thread_reaches_the_caller(on_the_callers_thread):
    both, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def work(_):
        both.wait()
        if (threading.current_thread() is caller) == on_the_callers_thread:
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        in_parallel(work, range(2))
