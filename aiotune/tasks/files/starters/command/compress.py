"""Prints how small zlib makes some text, at a level and a size of its table."""

import sys
import zlib

level, table = map(int, sys.argv[1:])
text = " ".join(str(number**2) for number in range(50_000)).encode()
packer = zlib.compressobj(level, memLevel=table)
print("size:", len(packer.compress(text) + packer.flush()))
