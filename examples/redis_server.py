"""Redis on loopback: the most writes a second, while 99% of them take under a limit.

It needs redis-server and redis-benchmark, as from `apt-get install redis-server`.

aiotune tune examples/redis_server.py --seconds 60
"""

import contextlib
import csv
import os
import socket
import subprocess
import tempfile
import time

import aiotune as at

HOST = "127.0.0.1"
space = {
    "fsync": ["everysec", "always"],  # These two are the server's,
    "io_threads": [1, 2],
    "clients": at.log_uniform(1, 200, integer=True),  # and these its clients'.
    "pipeline": at.log_uniform(1, 128, integer=True),
}


@contextlib.contextmanager
def server(fsync, io_threads):
    """A fresh server for each config. `load_test` gets its port through the environment."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    os.environ["REDIS_PORT"] = str(port)
    settings = {"bind": HOST, "port": port, "save": "", "appendonly": "yes"}
    settings |= {"appendfsync": fsync, "io-threads": io_threads}
    words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(["redis-server", *words, "--dir", folder])
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"redis-server exited with status {process.returncode}")
                time.sleep(0.01)
            yield
        finally:
            process.terminate()
            process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def redis_task(p99_ms, requests):
    def load_test(clients, pipeline, **server_knobs):
        words = ["-h", HOST, "-p", os.environ["REDIS_PORT"], "-t", "set", "-r", 10_000, "--csv"]
        words += ["-c", clients, "-P", pipeline, "-n", max(requests, 10 * clients * pipeline)]
        printed = subprocess.check_output(["redis-benchmark", *map(str, words)], text=True)
        (row,) = csv.DictReader(printed.splitlines())
        return {"rps": float(row["rps"]), "p99": float(row["p99_latency_ms"])}

    return at.Objective(
        load_test,
        space,
        name="redis",
        around=server,
        noisy=True,
        objective="rps",
        maximize=True,
        limits=[f"p99 < {p99_ms}"],
        default={"fsync": "everysec", "io_threads": 1, "clients": 4, "pipeline": 1},
    )


tasks = [redis_task(p99_ms=5, requests=10_000)]
