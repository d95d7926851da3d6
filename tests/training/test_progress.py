import importlib
import sys

import pytest

from cnf_jax.training.progress import ProgressReporter


@pytest.mark.parametrize("is_terminal", [True, False])
def test_terminal_gets_progress_bar_and_pipe_gets_lines(is_terminal, tmp_path, capsys, monkeypatch):
    importlib.import_module("ipykernel")  # importing it must not be mistaken for running in a notebook
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with ProgressReporter(tmp_path, [], start_step=0, last_step=10, batch_size=4, tensorboard=False) as reporter:
        reporter.update_status(1, 2.0)
        reporter.update_status(5, 1.5)
        reporter.record_row({"step": 5, "epoch": 0.5, "loss": 1.5})
    stdout, stderr = capsys.readouterr()
    output, other_output = (stderr, stdout) if is_terminal else (stdout, stderr)
    assert all(part in output for part in ("step 5/10", "loss 1.5000", "examples/s", "left"))
    assert ("\r" in output) == is_terminal and not other_output
