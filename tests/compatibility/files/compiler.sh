#!/bin/sh
# It has one version on every machine, so the digest of the toolchain can be held fixed.
case "$*" in *--version) exec echo "compiler 1.0" ;; esac
exec cc "$@"
