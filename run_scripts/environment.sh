# Sourced by the scripts beside this one. It finds the checkout and its Python, and names the sentence encoder for gab.
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=python
venv=${VENV:-.venv}
[[ $venv == /* ]] || venv=$checkout/$venv
[[ -x $venv/bin/python ]] && python=$venv/bin/python
embedder=${EMBEDDER:-sentence-transformers/all-mpnet-base-v2}
