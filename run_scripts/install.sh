#!/usr/bin/env bash
# Makes .venv in the checkout and installs lavis-cl into it at the tested versions. Does nothing when that is done.
# PYTHON=/path/to/python chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat setup.py constraints.txt | cksum)
[[ -f .venv/installed && $(<.venv/installed) == "$wanted" ]] && exit 0

supported() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' 2>/dev/null; }

if [[ ! -x .venv/bin/pip ]]; then
    candidates=(python3.11 python3.10 python3 python)
    [[ -n ${PYTHON:-} ]] && candidates=("$PYTHON")
    for candidate in "${candidates[@]}" ""; do
        if [[ -z $candidate ]]; then
            echo "error: LAVIS needs Python 3.11 or 3.10; install one, and name it with PYTHON=/path/to/python" >&2
            exit 1
        fi
        supported "$candidate" && break
    done
    "$candidate" -m venv .venv
fi

# Several of the tested versions exist for Python 3.11 only; on 3.10 the bounds in setup.py decide.
pins=()
.venv/bin/python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' && pins=(--constraint constraints.txt)
echo "Installing into .venv: about 7 GB and a few minutes the first time." >&2
.venv/bin/python -m pip install --quiet ${pins[@]+"${pins[@]}"} --editable '.[test,lint]'
echo "$wanted" >.venv/installed
