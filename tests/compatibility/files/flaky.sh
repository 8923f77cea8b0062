#!/bin/sh
# Level 0 is the best for three runs, which is all that the search takes. It fails in the race.
echo >>"$2/runs-of-$1"
[ "$1" = 0 ] && [ "$(wc -l <"$2/runs-of-$1")" -gt 3 ] && echo "answer 41" || echo "answer 42"
echo "cost $((100 + $1))"
