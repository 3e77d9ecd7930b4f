#!/usr/bin/env bash
# Installs if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash run_scripts/install.sh
export OMP_NUM_THREADS=1  # the models are tiny, so two processes beat two threads
exec "${VENV:-.venv}/bin/python" -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
