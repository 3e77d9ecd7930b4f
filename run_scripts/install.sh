#!/usr/bin/env bash
# Makes .venv in the checkout and installs lavis-cl into it at the tested versions. Does nothing when that is done.
# Python 3.11 or 3.10 gives the LAVIS stack, and is taken where there is one. A later Python gives the current stack.
# PYTHON=python3.13 VENV=.venv-current before this or any other script chooses the interpreter and the folder.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

fail() {
    echo "error: $1" >&2
    exit 1
}
version() { "$1" -c 'import sys; v = sys.version_info; print(f"{v[0]}.{v[1]}"); sys.exit(v < (3, 10))' 2>/dev/null; }

if [[ -n ${PYTHON:-} ]]; then
    asked=$(version "$PYTHON") || fail "PYTHON=$PYTHON does not start Python 3.10 or later"
    if [[ -x $venv/bin/pip && $(version "$venv/bin/python") != "$asked" ]]; then
        fail "$venv was not made with Python $asked; delete it, or name another folder with VENV=FOLDER"
    fi
fi

if [[ ! -x $venv/bin/pip ]]; then
    for python in ${PYTHON:+"$PYTHON"} python3.11 python3.10 python3 python python3.13 python3.12 python3.14 ""; do
        [[ -n $python ]] || fail "found no Python 3.10 or later; install one, and name it with PYTHON=/path/to/python"
        version "$python" >/dev/null && break
    done
    "$python" -m venv "$venv"
fi

# The exact tested versions are for these two Pythons. On the others, the bounds in setup.py decide.
case $(version "$venv/bin/python") in
    3.11) pins=constraints.txt ;;
    3.13) pins=constraints-current.txt ;;
    *) pins=/dev/null ;;
esac
wanted=$({ pwd; cat setup.py "$pins"; } | cksum)
[[ -f $venv/installed && $(<"$venv/installed") == "$wanted" ]] && exit 0

echo "Installing into $venv: about 7 GB and a few minutes the first time." >&2
"$venv/bin/python" -m pip install --quiet --constraint "$pins" --editable '.[test,lint]'
echo "$wanted" >"$venv/installed"
