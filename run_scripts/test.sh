#!/usr/bin/env bash
# Installs if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash run_scripts/install.sh
exec .venv/bin/python -m pytest "$@"
