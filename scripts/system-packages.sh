#!/bin/sh
# Installs the system packages that the Makefile needs and that are missing, after saying which.
set -eu
python=$1

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "selftaught needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2
    exit 1
fi

packages=
# Debian and Ubuntu ship venv's installer apart from Python.
"$python" -c 'import ensurepip' 2>/dev/null ||
    packages=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
# The sandbox builds its system call filter with it.
[ "$(uname)" != Linux ] || "$python" -c 'import ctypes; ctypes.CDLL("libseccomp.so.2")' 2>/dev/null ||
    packages="$packages libseccomp2"
[ -n "$packages" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalent of Debian's $packages." >&2
    exit 1
fi
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
echo "Installing the system packages $packages with ${sudo:+sudo }apt-get."
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $packages
