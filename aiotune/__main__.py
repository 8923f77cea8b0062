import sys

from aiotune.cli import main

sys.exit(main())
