"""GCC's flags for a whole program, a ray tracer. Each picture must equal the default's.

aiotune tune examples/gcc_flags.py --seconds 30
"""

from pathlib import Path

import aiotune as at

space = {
    "level": ["1", "2", "3", "s"],
    "arch": [None, "native"],  # An argument that holds None is left out.
    "unroll": [None, "-funroll-loops"],
    "errno": [None, "-fno-math-errno"],
    "traps": [None, "-fno-trapping-math"],
    "vectorize": [None, "-ftree-vectorize", "-fno-tree-vectorize"],
    "inline_limit": [None, 10, 100, 1000],
    "align": [None, 16, 64],
}
flags = ["-O{level}", "-march={arch}", "{unroll}", "{errno}", "{traps}", "{vectorize}"]
flags += ["-finline-limit={inline_limit}", "-falign-loops={align}"]
source = Path(__file__).with_name("raytrace.c")

tasks = [
    at.Command(
        run=["./raytrace", "picture.pgm"],
        # A fused multiply-add rounds in another way, which would change some pixels.
        build=["gcc", *flags, "-ffp-contract=off", source, "-o", "raytrace", "-lm"],
        space=space,
        output="picture.pgm",
        default=dict.fromkeys(space) | {"level": "2"},
    )
]
