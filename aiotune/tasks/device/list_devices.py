"""Prints the devices of an API as JSON. A driver may crash or hang, so it is a process of its own.

Usage: python -m aiotune.tasks.device.list_devices opencl|cuda
"""

import dataclasses
import json
import sys

from aiotune.tasks.device.device import part_of


def main(api: str) -> None:
    try:
        found = part_of(api, "driver").survey()
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
    print(f"\n{json.dumps([dataclasses.asdict(device) for device in found])}")


if __name__ == "__main__":
    main(sys.argv[-1])
