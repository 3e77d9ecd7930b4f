#!/usr/bin/env bash
# Installs if needed, then learns the five tasks of the built-in synthetic benchmark. Arguments go to lavis-cl.
set -euo pipefail
cd "$(dirname "$0")/.."
bash run_scripts/install.sh
exec "${VENV:-.venv}/bin/lavis-cl" quickstart "$@"
