"""The worker process of one variant. It reads JSON requests from stdin, and writes one JSON response for each."""

import json
import os
import pkgutil
import sys
import time
from typing import Any

from experiments.benchmarks.cases import Workload


def serve_requests(job_factory: str) -> None:
    """Creates the job from the first request. Each later one is "autotune", "warm_up" or the seconds to sample for."""
    start_time = time.monotonic()
    response_stream = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps the output of libraries out of the responses

    def send_response(response: Any) -> None:
        print(json.dumps(response), file=response_stream, flush=True)

    request = json.loads(input())
    job = pkgutil.resolve_name(job_factory)(Workload.from_json(request["workload"]), **request["options"])
    metadata = job.metadata | {"prepare_s": time.monotonic() - start_time}
    send_response({"metadata": metadata, "needs_autotuning": job.autotune is not None})

    for line in sys.stdin:
        request, start_time = json.loads(line), time.monotonic()
        if request == "autotune":
            send_response(job.autotune() | {"autotune_s": time.monotonic() - start_time})
        elif request == "warm_up":
            send_response({"first_call_s": job.sample()} if job.needs_warm_up else {})
        else:
            samples = [job.sample()]
            while time.monotonic() < start_time + request:
                samples.append(job.sample())
            send_response(samples)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
