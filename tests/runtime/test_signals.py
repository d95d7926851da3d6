"""Signals that stop a run, and the time that a resumed run reports."""

import itertools
import signal
import time
from types import SimpleNamespace

import pytest

import cnf_jax
from cnf_jax.runtime.signals import capture_stop_signals
from cnf_jax.training import progress
from tests.helpers import call_at_step, create_bar_dataset, create_tiny_config, run_python


def test_repeated_scheduler_signals_only_request_a_stop():
    """Runs in a subprocess, because an unhandled signal terminates the process."""
    script = """
import signal
from cnf_jax.runtime.signals import capture_stop_signals
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    with capture_stop_signals() as stop_event:
        signal.raise_signal(number)
        assert stop_event.is_set()
        for repeated in (signal.SIGTERM, signal.SIGUSR2):
            signal.raise_signal(repeated)
    assert signal.getsignal(number) == signal.SIG_DFL
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr


def test_second_sigint_raises_and_existing_warning_handler_is_kept():
    received_signals = []
    previous_usr1_handler = signal.signal(signal.SIGUSR1, lambda number, frame: received_signals.append(number))
    previous_sigint_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores SIGINT
    try:
        with capture_stop_signals() as stop_event:
            signal.raise_signal(signal.SIGUSR1)
            assert received_signals == [signal.SIGUSR1] and not stop_event.is_set()
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGUSR1, previous_usr1_handler)
        signal.signal(signal.SIGINT, previous_sigint_handler)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["holdout", "refit"])
def test_reported_seconds_sum_over_all_attempts(protocol, tmp_path, monkeypatch):
    """Each attempt takes 1,000 s by a mock clock, and the pauses between them 50,000 s."""
    clock = SimpleNamespace(now=time.monotonic())
    ticks = itertools.count(step=1e-6)  # the progress bar divides by the time between two readings
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now + next(ticks), time=time.time))
    config = create_tiny_config(train={"protocol": protocol, "epochs": 3}, log={"every_steps": 1})

    def advance_clock_and_interrupt():
        clock.now += 1000
        signal.raise_signal(signal.SIGINT)

    for step in (5, 1 if protocol == "refit" else 7):  # with refit, one stop in each of its two training phases
        call_at_step(monkeypatch, step, advance_clock_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            cnf_jax.train(config, tmp_path, create_bar_dataset())
        clock.now += 50_000
    assert cnf_jax.train(config, tmp_path, create_bar_dataset())["seconds"] == 2000
