#!/bin/sh
sleep "${PAUSE:-0}"
[ "$1" -lt 0 ] && exit 1
echo "answer 42"
echo "{\"cost\": $(($1 + 1)), \"size\": $(($1 * 3))}"
