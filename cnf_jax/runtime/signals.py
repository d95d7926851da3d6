"""Converts Ctrl-C and scheduler signals into a stop request, which the training loop checks between steps.

`--help` imports this module, so it must not import jax or numpy.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_STOP_MESSAGE = "Stopped. Run the same command to resume."
WARNING_SIGNALS = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
"""Sent by Slurm, LSF and Grid Engine before a time limit or a preemption. By default they terminate the process."""


class RunInterrupted(KeyboardInterrupt):
    """Raised when a run stops on a signal, after it has saved its state."""


@contextlib.contextmanager
def report_interruption() -> Iterator[None]:
    """Reports how to resume if a signal ends the block. Outside the training loop there is no state to save."""

    def terminate_process(signal_number: int, frame: object) -> None:
        # Does not raise: the handler may run where Python ignores exceptions, such as in a finalizer.
        os.write(2, f"{_STOP_MESSAGE}\n".encode())
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    handles_sigterm = _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if handles_sigterm:
        signal.signal(signal.SIGTERM, terminate_process)
    try:
        yield
    except KeyboardInterrupt as interruption:
        raise RunInterrupted(str(interruption) or _STOP_MESSAGE) from None
    finally:
        if handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def capture_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that the first stop signal sets. A later SIGINT goes to its previous handler.

    Other signals may repeat without interrupting the save: Slurm sends SIGTERM and SIGUSR2 together, and a launcher
    forwards signals that its child has also received. A warning signal that already has a handler keeps it.
    """
    stop_event = threading.Event()
    unhandled_signals = [number for number in WARNING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    captured_signals = (signal.SIGINT, signal.SIGTERM, *unhandled_signals) if _is_main_thread() else ()
    previous_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in captured_signals}

    def request_stop(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])
        if not stop_event.is_set():  # `set` takes a lock, which a nested call of this handler must not wait for
            stop_event.set()

    for number in captured_signals:
        signal.signal(number, request_stop)
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _is_main_thread() -> bool:
    """Returns whether this is the main thread, the only one that can install signal handlers."""
    return threading.current_thread() is threading.main_thread()
