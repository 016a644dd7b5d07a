import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial

import pytest

from indexers.base.tasks import Task, is_abandoned, report, run_tasks, stream_tasks

PATIENCE = 30


class Inline(Executor):
    """An executor of an unknown kind, which keeps what it would have logged."""

    def __init__(self):
        self.logged = []

    def submit(self, task):
        self.logged.append(repr(task))
        (future := Future()).set_result(task())
        return future


def test_results_keep_the_order_of_the_tasks_whichever_ends_first():
    second_is_taken, taken = threading.Event(), []
    tasks = [Task(lambda: second_is_taken.wait(PATIENCE) and "first"), Task(lambda: "second")]
    assert run_tasks(tasks, 2, take=lambda result: (taken.append(result), second_is_taken.set())) == []
    assert taken == ["second", "first"]

    second_is_taken.clear()
    tasks = [Task(tasks[0].work, 1), Task(tasks[1].work, 2)]
    assert run_tasks(tasks, 2, lambda done, _: done == 2 and second_is_taken.set()) == ["first", "second"]


def test_an_executor_gets_the_tasks_and_cannot_log_what_they_hold():
    told, executor = [], Inline()
    tasks = [Task(partial(len, "secret"), size) for size in (3, 4)]
    assert run_tasks(tasks, executor, lambda *counts: told.append(counts)) == [6, 6]
    assert told == [(0, 7), (3, 7), (7, 7)]
    assert len(executor.logged) == 2
    assert "secret" not in "".join(executor.logged)


def test_a_task_can_report_a_part_of_its_size():
    told, seen = [], threading.Event()

    def progress(done, _total):
        told.append(done)
        if done:
            seen.set()

    run_tasks([Task(lambda: (report(4), seen.wait(PATIENCE)), 10)], 1, progress)
    assert sorted(set(told) - {0}) == [4, 10]


@pytest.mark.parametrize("own_threads", [True, False])
def test_the_error_of_the_first_task_is_raised_and_the_others_are_abandoned(own_threads):
    later_has_failed, has_begun, ended = threading.Event(), threading.Event(), []

    def first():
        later_has_failed.wait(PATIENCE)
        raise KeyError

    def later():
        has_begun.wait(PATIENCE)
        later_has_failed.set()
        raise ValueError

    def endless():
        has_begun.set()
        while not is_abandoned():
            threading.Event().wait(0.001)
        ended.append(True)

    with ThreadPoolExecutor(3) as pool:
        with pytest.raises(KeyError):
            run_tasks([Task(first), Task(later), Task(endless)], 3 if own_threads else pool)
        assert ended == [True]


def test_a_stream_runs_only_a_few_tasks_ahead():
    begun = []
    results = stream_tasks([Task(lambda number=number: begun.append(number) or number) for number in range(99)], 2)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    results.close()
    assert len(begun) <= 5 + 4
