"""Deep recursion, on a stack that `ulimit -s` does not bound."""

import sys

from aiotune.models.tuning.large_stack import on_large_stack


def test_a_large_stack_takes_deep_recursion_and_leaves_the_limit_as_it_was():
    def depth(count):
        return 1 + sum(map(depth, [count - 1])) if count else 0  # `map` recurses in C too.

    before = sys.getrecursionlimit()
    assert on_large_stack(depth)(50_000) == 50_000
    assert sys.getrecursionlimit() == before
