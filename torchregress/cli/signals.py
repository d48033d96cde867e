"""SIGTERM and Ctrl-C, turned into an exception at a moment when a checkpoint can be taken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """The process was asked to stop. It is no `Exception`, so that a sweep does not go on to its next job."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Signals:
    """Raises `Interrupted` on a signal: at once, or while `deferred` at the next `check` or second signal."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self.waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        again, self.pending = self.pending is not None, number
        if again or not self.waiting:
            self.check()

    def check(self) -> None:
        if (number := self.pending) is not None:
            self.pending = None
            raise Interrupted(number)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False
        self.check()

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Handle those signals that nothing else does. submitit needs its own handler to requeue a job."""
        defaults: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
        main = threading.current_thread() is threading.main_thread()
        free = [
            number for number, default in defaults.items() if main and signal.getsignal(number) is default
        ]
        try:
            for number in free:
                signal.signal(number, self)
            yield
        finally:
            for number in free:
                signal.signal(number, defaults[number])


SIGNALS = Signals()
