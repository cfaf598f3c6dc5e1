"""Putting off a request to stop until the work in hand is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def noting(note: Callable[[signal.Signals], object], *signals: signal.Signals) -> Iterator[None]:
    """Make each of `signals` only call `note`, until the block ends. A second Ctrl-C interrupts as usual."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        note(signal.Signals(number))

    # Only the main thread gets signals.
    handled = signals if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as undo:
        for number in handled:
            # A shell's background job is meant to ignore Ctrl-C.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous = signal.signal(number, handle)
                undo.callback(signal.signal, number, previous)
        yield
