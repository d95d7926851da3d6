"""Progress reporting to the console, to `metrics.jsonl` and to TensorBoard."""

import contextlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cnf_jax import hosts
from cnf_jax.runtime import filesystem
from cnf_jax.training.config import flatten_config
from cnf_jax.training.workdir import METRICS_FILE, MetricsRow


class ProgressReporter:
    """Writes the logs of a run, and shows a progress bar on a terminal or in a notebook, or else plain lines.

    It is a context manager. `rows` are those up to `start_step`, and replace the contents of `metrics.jsonl`, in which
    a killed run may have left later rows.
    """

    def __init__(
        self,
        directory: Path,
        rows: list[MetricsRow],
        start_step: int,
        last_step: int,
        batch_size: int,
        tensorboard: bool,
    ) -> None:
        self._directory, self._last_step, self._batch_size = directory, last_step, batch_size
        with self._wrap_write_errors():
            (directory / METRICS_FILE).unlink(missing_ok=True)
            self._file = (directory / METRICS_FILE).open("w")  # kept open, since some file systems cannot append
            self._write_rows(rows)
            self._tensorboard = _TensorBoardWriter(directory, start_step) if tensorboard else None
        self._bar = tqdm(
            total=last_step,
            initial=start_step,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total} | {desc}",
            desc="compiling",
            dynamic_ncols=True,
            disable=not (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")),
        )
        self._status = ""
        self._baseline: tuple[int, float] | None = None  # the step and the time from which the speed is measured

    def __enter__(self) -> "ProgressReporter":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()
        for writer in (self._file, self._tensorboard):
            with contextlib.suppress(OSError):  # every write was flushed, so any error has already been raised
                if writer:
                    writer.close()

    def update_status(self, step: int, loss: float) -> None:
        """Updates the progress bar with the current `step` and `loss`, the speed and the remaining time."""
        now, self._status = time.monotonic(), f"loss {loss:.4f}"
        if self._baseline is None:  # the first dispatch includes compilation
            self._baseline = step, now
        else:
            steps_per_second = (step - self._baseline[0]) / (now - self._baseline[1])
            throughput = steps_per_second * self._batch_size
            remaining_time = tqdm.format_interval((self._last_step - step) / steps_per_second)
            self._status += f" | {throughput:,.{int(throughput < 100)}f} examples/s | {remaining_time} left"
        self._bar.n = step
        self._bar.set_description_str(self._status)

    def record_row(self, row: MetricsRow) -> None:
        """Appends `row` to the logs, and prints its validation scores."""
        with self._wrap_write_errors():
            self._write_rows([row])
            if self._tensorboard:
                self._tensorboard.write_row(row)
        if self._bar.disable:
            log_message(f"step {row['step']}/{self._last_step} | {self._status}")
        if "validation" in row:
            log_message(f"epoch {row['epoch']:.4g} | validation {format_scores(row['validation'])}")

    def _write_rows(self, rows: list[MetricsRow]) -> None:
        print(end="".join(json.dumps(row) + "\n" for row in rows), file=self._file, flush=True)

    def _wrap_write_errors(self) -> contextlib.AbstractContextManager[None]:
        return filesystem.wrap_storage_errors(
            f"Cannot write the logs in {self._directory}", "The checkpoints are kept. "
        )


class _TensorBoardWriter:
    """Writes an event file synchronously. `SummaryWriter` uses a thread, and hangs once a full disk has killed it."""

    def __init__(self, directory: Path, start_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        self._writer, self._event_type = EventsWriter(str(directory.resolve() / "events")), event_pb2.Event
        session_log = {"status": event_pb2.SessionLog.START}  # hides the events of a killed run after its checkpoint
        self._writer.write_event(self._event_type(wall_time=time.time(), step=start_step + 1, session_log=session_log))

    def write_row(self, row: MetricsRow) -> None:
        entries = flatten_config({name: value for name, value in row.items() if name != "strengths"}, "/")
        values = [{"tag": tag, "simple_value": value} for tag, value in entries.items() if isinstance(value, float)]
        self._writer.write_event(self._event_type(wall_time=time.time(), step=row["step"], summary={"value": values}))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def log_message(message: str) -> None:
    """Prints `message` on the primary host, above the progress bar if there is one."""
    if hosts.is_primary_host():
        tqdm.write(message)
        sys.stdout.flush()


def format_scores(scores: dict[str, Any]) -> str:
    """Returns `scores` as one line, without the per-class and per-value entries."""
    entries = [
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in flatten_config(scores, " ").items()
        if isinstance(value, float) and not re.search(r"\bper_(class|value)\b", name)
    ]
    return f"{', '.join(entries)} on {scores['count']:,} examples"


class Stopwatch:
    """Measures the elapsed time of a run from its construction, plus the time before the run was resumed."""

    def __init__(self) -> None:
        self._start_time, self._previous_seconds = time.monotonic(), 0.0

    def resume_from(self, checkpoint_seconds: float) -> None:
        """Adopts the total that a checkpoint recorded. `refit` restores two checkpoints, and the later one counts."""
        self._previous_seconds = max(self._previous_seconds, checkpoint_seconds)

    def get_elapsed_seconds(self) -> float:
        return self._previous_seconds + time.monotonic() - self._start_time
