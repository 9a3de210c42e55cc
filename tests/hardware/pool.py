"""Running probes in worker processes, any of which may crash, hang or lose its device."""

from __future__ import annotations

import collections
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tests.hardware import outcomes, probes
from tests.hardware.targets import Target

Task = tuple[str, str]  # a subject, and the name of one of its probes

_SECONDS = 120  # for one question
_SET_UP = "set-up"


class _Worker:
    def __init__(self, make_target: Callable[[], Target]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, make_target))
        self.process.start()
        theirs.close()

    def begin(self, task: Task, answered: Collection[str]) -> None:
        self.task, self.question, self.deadline = task, _SET_UP, time.monotonic() + _SECONDS
        self.pipe.send((task, set(answered)))

    def receive(self) -> tuple[str, Any]:
        self.deadline = time.monotonic() + _SECONDS
        try:
            event, value = self.pipe.recv()
        except (EOFError, OSError):
            return "died", outcomes.CRASHES
        return event, value

    def stop(self) -> None:
        assert self.process.pid is not None
        try:
            os.killpg(self.process.pid, signal.SIGKILL)  # with the ranks that it started
        except ProcessLookupError:
            self.process.kill()
        self.process.join()


def run(
    tasks: Iterable[Task], make_target: Callable[[], Target], workers: int
) -> Iterator[tuple[Task, dict[str, str]]]:
    """Each task with its answers, as it ends. This process must not have used the device."""
    queue = collections.deque(tasks)
    answers: dict[Task, dict[str, str]] = collections.defaultdict(dict)
    busy: list[_Worker] = []
    try:
        while queue or busy:
            while queue and len(busy) < workers:
                busy.append(_Worker(make_target))
                task = queue.popleft()
                busy[-1].begin(task, answers[task])
            multiprocessing.connection.wait([worker.pipe for worker in busy], 1)
            for worker in list(busy):
                if worker.pipe.poll():
                    event, value = worker.receive()
                elif time.monotonic() > worker.deadline:
                    event, value = "died", outcomes.HANGS
                else:
                    continue
                task = worker.task
                if event == "asking":
                    worker.question = value
                    continue
                if event == "answered":
                    answers[task] |= value
                    worker.question = _SET_UP
                    continue
                if event == "died":
                    answers[task][worker.question] = value
                if event == "died" and worker.question != _SET_UP:
                    queue.appendleft(task)
                else:
                    yield task, answers.pop(task)
                if event == "done" and queue and probes.shares_process(task[0], queue[0][0]):
                    task = queue.popleft()
                    worker.begin(task, answers[task])
                else:
                    worker.stop()
                    busy.remove(worker)
    finally:
        for worker in busy:
            worker.stop()


def _serve(pipe: Any, make_target: Callable[[], Target]) -> None:
    os.setpgid(0, 0)
    target = make_target()
    while True:
        (subject, name), answered = pipe.recv()
        for question, call in probes.questions(subject, name, target):
            if question in answered:
                continue
            pipe.send(("asking", question))
            outcome = outcomes.attempt(call)
            if not target.is_usable():
                pipe.send(("died", f"{outcomes.LOST}: {outcome}"))
                return
            pipe.send(("answered", outcome if isinstance(outcome, dict) else {question: outcome}))
        pipe.send(("done", None))
