"""The entry point of one run of a sweep: `python -m cnf_jax.sweeps.worker JOB`, with the job as JSON."""

import json
import os
import select
import signal
import sys
import threading
from typing import Any

import cnf_jax
from cnf_jax import hosts
from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.sweeps.slots import get_processor_name, list_usable_cores

Job = dict[str, Any]
"""The keys are `config`, `workdir`, `source` (the config's name or file) and `command`. The launcher adds `cores`."""

OUTCOME_FILE = "outcome.json"
ERROR_PREFIX = "error: "
STOPPED_EXIT_CODE = 130


def run_job(job: Job) -> None:
    if job["cores"]:  # before JAX sizes its thread pools
        os.sched_setaffinity(0, job["cores"])
    from cnf_jax.training.workdir import write_json

    sys.argv = job["command"]  # recorded in `result.json`
    if job["source"]:
        cnf_jax.get_config(job["source"])  # registers the custom components
    cnf_jax.train(job["config"], job["workdir"])
    if not hosts.is_primary_host():
        return
    trained_model = cnf_jax.load(job["workdir"])
    outcome = {
        "multiply_adds": cnf_jax.summarize(trained_model.model, trained_model.input_shape).multiply_adds,
        "processor": get_processor_name(),
        "cores": len(list_usable_cores()),
        "data.dir": job["config"]["data"]["dir"],
    }
    write_json(filesystem.as_location(job["workdir"]) / OUTCOME_FILE, outcome)


def _terminate_on_stdin_close() -> None:
    """Sends SIGTERM to this process when stdin closes, which happens when the sweep requests a stop or is killed.

    It is skipped if a signal has already arrived, as at a system shutdown: a second one after the save would replace
    the exit code that reports the save.
    """
    wakeup_read_fd, wakeup_write_fd = os.pipe()
    os.set_blocking(wakeup_write_fd, False)
    signal.set_wakeup_fd(wakeup_write_fd)

    def watch_stdin() -> None:
        os.read(0, 1)
        if not select.select([wakeup_read_fd], [], [], 0.5)[0]:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch_stdin, daemon=True).start()


def main() -> int:
    _terminate_on_stdin_close()
    try:
        run_job(json.loads(sys.argv[1]))
    except (UserError, OSError) as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        return STOPPED_EXIT_CODE
    return 0


if __name__ == "__main__":
    sys.exit(main())
