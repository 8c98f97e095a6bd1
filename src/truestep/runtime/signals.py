"""SIGTERM and Ctrl-C. A handler only takes note; the loop acts at its next boundary."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from truestep.utilities.exceptions import SIGTERMException


class Signals:
    """The signal that a run has received and not yet acted on."""

    def __init__(self) -> None:
        self.noted = 0
        """The signal that this process got."""
        self.received = 0
        """The signal to act on, which among several ranks is the one that they agreed on."""
        self.forced = False
        """Whether a second Ctrl-C cut in, perhaps halfway through an update."""

    @contextmanager
    def watched(self, joint: bool = False, also: int | None = None) -> Iterator[None]:
        """Take note of signals, `also` included, and give the previous handlers back afterwards."""
        self.noted, self.received, self.forced = 0, 0, False
        previous: dict[int, Any] = {}

        def note(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGINT and self.noted == signal.SIGINT:
                self.forced = True
                raise KeyboardInterrupt
            # A scheduler follows its warning with SIGTERM, which must not take the warning's place.
            self.noted = self.noted if self.noted == also else number
            self.received = self.received if joint else self.noted
            if number != signal.SIGINT and callable(previous[number]):
                previous[number](number, frame)

        if threading.current_thread() is threading.main_thread():
            for number in filter(None, {signal.SIGTERM, also}):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    previous[number] = signal.signal(number, note)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                previous[signal.SIGINT] = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def act(self) -> None:
        """End the run if a signal came."""
        if self.received:
            raise KeyboardInterrupt if self.received == signal.SIGINT else SIGTERMException(128 + self.received)


def obey_only_parent() -> None:
    """In a loader worker: outlive a signal sent to the whole job, so that the trainer can finish its step and save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()

    def wait() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait({signal.SIGTERM}, 0.5)) and received.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
