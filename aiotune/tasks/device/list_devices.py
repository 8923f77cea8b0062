"""Prints the devices of an API as JSON. A driver may crash or hang, so it is a process of its own.

Usage: python -m aiotune.tasks.device.list_devices opencl|cuda
"""

import dataclasses
import json
import sys

from aiotune.tasks.device.device import Device


def main(api: str) -> None:
    try:
        found = _devices(api)
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
    print(f"\n{json.dumps([dataclasses.asdict(device) for device in found])}")


def _devices(api: str) -> list[Device]:
    if api == "cuda":
        from aiotune.tasks.device import cuda_driver

        return cuda_driver.list_devices()
    from aiotune.tasks.device import opencl

    return opencl.list_devices()


if __name__ == "__main__":
    main(sys.argv[-1])
