#!/usr/bin/env bash
# Makes .venv in the checkout and installs lavis-cl into it at the tested versions. Does nothing when that is done.
# Python 3.11 or 3.10 gives the LAVIS stack, and is taken where there is one. A later Python gives the current stack.
# PYTHON=python3.13 VENV=.venv-current before this or any other script chooses the interpreter and the folder.
# TORCH=torch==2.10.0 chooses PyTorch. Without it, the script takes one that fits this machine's NVIDIA driver and GPU.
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

# The tested PyTorch is built for CUDA 13, which needs a driver for it and has no kernels below compute capability 7.5.
needs_cuda_12() {
    local report
    report=$(nvidia-smi 2>/dev/null) || return 1
    [[ $report =~ CUDA\ Version:\ *([0-9]+) && ${BASH_REMATCH[1]} -lt 13 ]] && return 0
    report=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || return 1
    grep -qE '^([1-6]\.|7\.[0-4])' <<<"$report"
}

# Such as "2.10.0 12.8": the environment's PyTorch, and the CUDA that it is built for. Importing it would take seconds.
read -r installed built_for < <("$venv/bin/python" -c '
import importlib.util, runpy
about = runpy.run_path(importlib.util.find_spec("torch").submodule_search_locations[0] + "/version.py")
print(about["__version__"].partition("+")[0], about["cuda"])' 2>/dev/null) || true

if [[ -n ${TORCH:-} ]]; then
    torch=$TORCH
elif [[ ${built_for:-} == 12.* ]]; then  # someone chose it, perhaps for a compute node that cannot be asked from here
    torch=torch==$installed
elif needs_cuda_12; then
    torch=torch==2.10.0
else
    torch=
fi
if [[ -f $venv/installed && $(<"$venv/installed") == "$wanted" ]]; then
    [[ -z $torch || $torch == "torch==${installed:-}" ]] && exit 0
fi

echo "Installing into $venv${torch:+ with $torch}: about 7 GB and a few minutes the first time." >&2
if [[ -n $torch ]]; then  # it brings its own versions of these
    grep -vE '^(torch|triton|nvidia-|cuda-)' "$pins" >"$venv/constraints.txt" || true
    pins=$venv/constraints.txt
fi
"$venv/bin/python" -m pip install --quiet --constraint "$pins" ${torch:+"$torch"} --editable '.[test,lint]'
echo "$wanted" >"$venv/installed"
