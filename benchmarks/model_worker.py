"""The process in which one model is built, or one runtime serves it, for model_race.py.

It uses only public interfaces, so it also works with the aiotune of another checkout.
"""

import asyncio
import statistics
import sys
import time
from multiprocessing.connection import Connection

TURN_SECONDS = 0.15
POLL_SECONDS = 0.02
MAX_IDLE_POLLS = 100


def aiotune_loader():
    from aiotune.models import load

    return load


def onnxruntime_loader():
    import onnxruntime

    def load(path, threads, sizes=None):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        for name, size in (sizes or {}).items():
            options.add_free_dimension_override_by_name(name, size)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

    return load


def openvino_loader():
    sys.modules["openvino_telemetry"] = None  # Without that package, OpenVINO reports to nobody.
    import openvino

    def load(path, threads, shapes=None):
        core = openvino.Core()
        model = core.read_model(path)
        if shapes:
            model.reshape(shapes)
        # Its default is bfloat16 where the CPU has that. Quantised layers still run in int8.
        options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        options["INFERENCE_NUM_THREADS"] = threads
        request = core.compile_model(model, "CPU", options).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return load


LOADERS = {
    "aiotune": aiotune_loader,
    "onnxruntime": onnxruntime_loader,
    "openvino": openvino_loader,
}


def wait_until_idle():
    """A runtime's threads spin for a while after a call, and would slow the next contender."""
    for _ in range(MAX_IDLE_POLLS):
        before = time.process_time()
        time.sleep(POLL_SECONDS)
        if time.process_time() - before < POLL_SECONDS / 10:
            return


class Service:
    def tune(self, path, records, seconds, options):
        import aiotune as at
        from aiotune import models

        async def tune():
            tasks = await models.extract_tasks(path, **options)
            return await at.tune(tasks, seconds=seconds, records=records)

        result = asyncio.run(tune())
        return {"trials": sum(len(task.trials) for task in result.values())}

    def compile(self, path, output, records, options):
        from aiotune import models

        start = time.perf_counter()
        report = asyncio.run(models.compile_model(path, output, records=records, **options))
        return {
            "seconds": time.perf_counter() - start,
            "tuned": len(report.tuned),
            "untuned": len(report.untuned),
            "estimate": report.estimated_latency,
            "fallback": len(getattr(report, "fallback", ())),
        }

    def load(self, runtime, path, threads, feed, options):
        """Return the seconds of loading and of a first call, without those of the imports."""
        load = LOADERS[runtime]()
        start = time.perf_counter()
        self.call = load(path, threads, **options)
        self.call(feed)
        seconds = time.perf_counter() - start
        wait_until_idle()
        return seconds

    def outputs(self, feeds):
        """Return each feed's outputs, and keep the feeds for `turn`."""
        results = [[array.copy() for array in self.call(feed)] for feed in feeds]
        shapes = {tuple(array.shape for array in feed.values()) for feed in feeds}
        self.feeds = feeds if len(shapes) > 1 else feeds[:1]
        wait_until_idle()
        return results

    def turn(self):
        """Return the mean seconds of a call, in the median pass over the feeds."""
        passes = []
        while sum(passes) < TURN_SECONDS:
            start = time.perf_counter()
            for feed in self.feeds:
                self.call(feed)
            passes.append(time.perf_counter() - start)
        wait_until_idle()
        return statistics.median(passes) / len(self.feeds)


def main(connection):
    service = Service()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(service, method)(*arguments), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
