"""The flags of `aiotune replay`."""

import argparse


def add_replay(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="records, a CSV file (knobs, time_ms), or what import reads")
    add("--task", metavar="NAME", help="which task of the records")
    add("--strategy", default="xgb", metavar="NAMES", help="one, several with commas, or all")
    add("--trials", type=int, metavar="N", help="default: 200")
    add("--seconds", type=float, metavar="S", help="on the virtual clock")
    add("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    add("--seeds", type=int, default=1, metavar="N", help="how many seeds to average")
    add("--workers", type=int, metavar="N", help="candidates under way at once (default: 1)")
    add("--warm-start", metavar="DIR", help="be guided by these records")
    add("--records", metavar="DIR", help="write the replay's trials here")
