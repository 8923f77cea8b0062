#!/usr/bin/env bash
# Unpacks lz4's source into the folder given, from the source package of this Debian or Ubuntu.
# It needs no root: apt works on lists of its own, in a temporary folder.
set -euo pipefail
mkdir -p "$1"
target=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p parts lists/partial
touch sources.list
for file in /etc/apt/sources.list /etc/apt/sources.list.d/{debian,ubuntu}.sources; do
    [ ! -f "$file" ] || sed -E 's/^(Types: )?deb( |$)/\1deb-src\2/' "$file" >"parts/${file##*/}"
done
options=(-qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/parts")
options+=(-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)")
apt-get "${options[@]}" update
apt-get "${options[@]}" source --download-only lz4
tar -xf lz4_*.orig.tar.* -C "$target" --strip-components 1
