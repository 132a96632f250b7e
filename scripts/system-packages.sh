#!/bin/sh
# Installs the system packages that the Makefile needs and that are missing, after saying which.
set -eu
python=$1

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "selftaught needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2
    exit 1
fi

# Debian and Ubuntu ship venv's installer apart from Python.
"$python" -c 'import ensurepip' 2>/dev/null && exit 0
package=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')

if ! command -v apt-get >/dev/null; then
    echo "$python cannot make a virtual environment. Install your system's equivalent of $package." >&2
    exit 1
fi
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
echo "Installing the system package $package with ${sudo:+sudo }apt-get."
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$package"
