import contextlib
import pickle
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

from tb_layerview._core import patches


class Base:
    def twice(self, x):
        return 2 * x


class Derived(Base):
    pass


def adding(number):
    return lambda call, *args: call(*args) + number


def test_wrappers_leave_in_any_order_and_the_last_puts_the_function_back():
    for seed in range(6):
        module = types.ModuleType("library")
        module.size = original = lambda x: len(x)
        stacks = {number: contextlib.ExitStack() for number in (10, 100, 1000)}
        for number, stack in stacks.items():
            stack.enter_context(patches.around(module, "size", adding(number)))
        for number in random.Random(seed).sample(list(stacks), 3):
            assert module.size("ab") == 2 + sum(stacks)
            assert "library.size" in patches.in_place()
            stacks.pop(number).close()
        assert module.size is original
        assert "library.size" not in patches.in_place()


def test_a_patch_of_one_object_leaves_no_state_on_it_and_spares_the_others():
    ours, other = Derived(), Derived()
    with patches.around_method(ours, "twice", adding(1)):
        assert (ours.twice(3), other.twice(3), pickle.loads(pickle.dumps(ours)).twice(3)) == (7, 6, 6)
        assert vars(ours) == {}
    assert "twice" not in vars(Derived)


def test_a_later_patch_of_someone_elses_stays_and_works():
    module = types.ModuleType("library")
    module.size = len
    with patches.around(module, "size", adding(1)):
        below = module.size
        module.size = lambda x: -below(x)
        assert module.size("ab") == -3
    assert module.size("ab") == -2


def test_threads_that_come_and_go_each_see_their_own_wrapper():
    def work(number):
        thread, seen = threading.get_ident(), set()

        def if_here(call, *args):
            return call(*args) + number * (threading.get_ident() == thread)

        for _ in range(2000):
            with patches.around(Derived, "twice", if_here):
                seen.add(Derived().twice(0))
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4])) == [{1}, {2}, {3}, {4}]
    assert "twice" not in vars(Derived)
