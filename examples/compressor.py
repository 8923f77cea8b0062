"""lz4, built by its own Makefile, and tuned for both speed and ratio on real text.

scripts/fetch_lz4.sh lz4        # or any other copy of its source
LZ4_SOURCE=lz4 aiotune tune examples/compressor.py --seconds 120
aiotune best --where "ratio >= 3"
"""

import os
from pathlib import Path

import aiotune as at

if not os.environ.get("LZ4_SOURCE"):
    raise at.InputError("Set LZ4_SOURCE to a folder with lz4's source.")
source = Path(os.environ["LZ4_SOURCE"]).resolve()
# Copies of files under the working folder keep their paths, and others only their names.
copied = source.relative_to(Path.cwd()) if source.is_relative_to(Path.cwd()) else Path()
programs = (copied / "programs").as_posix()

space = {
    # Configs that agree on these two share a build.
    "optimize": ["1", "2", "3"],
    "hash_bits": [10, 12, 14, 16],
    "level": [
        *(f"--fast={step}" for step in (32, 8, 2)),
        *(f"-{level}" for level in (1, 3, 5, 7, 9)),
    ],
    "block": at.pow2(4096, 1 << 18),
}
# lz4's own benchmark compresses in memory, restores the text and compares the two.
text = ["lib/lz4.c", "lib/lz4hc.c", "lib/lz4frame.h", "doc/lz4_manual.html", "NEWS"]
result = r"\((?P<ratio>[\d.]+)\), *(?P<speed>[\d.]+) MB/s *, *(?P<restore_speed>[\d.]+) MB/s"


def compressor(space: dict[str, object]) -> at.Command:
    flags = "CFLAGS=-O{optimize} -DLZ4_MEMORY_USAGE={hash_bits}"
    return at.Command(
        build=["make", "-B", "-C", programs, "lz4", flags],
        run=[
            f"{programs}/lz4",
            "-b",
            "-i0",
            "{level}",
            "-B{block}",
            *(source / name for name in text),
        ],
        files=[source / "Makefile.inc", source / "lib", source / "programs"],
        space=space,
        metric=result,
        objectives={"speed": "max", "ratio": "max"},
        name="lz4",
    )


tasks = [compressor(space)]
