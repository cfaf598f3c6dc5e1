"""Putting off a request to stop until the work in hand is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def noting(note: Callable[[signal.Signals], object], *signals: signal.Signals) -> Iterator[None]:
    """Inside, each of `signals` only calls `note`. A second Ctrl-C interrupts as usual."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        note(signal.Signals(number))

    with ExitStack() as undo:
        # Only the main thread gets signals, and a shell's background job is meant to ignore Ctrl-C.
        for each in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(each) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, each, signal.signal(each, handle))
        yield
