#!/bin/sh
# Read every export back with the trainers' own packages, in an environment of their own.
# Usage: tests/export/real_readers.sh [PYTEST OPTION...]
set -eu
cd "$(dirname "$0")/../.."
venv=${READERS_VENV:-.venv-readers}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet torch==2.13.0
"$venv/bin/python" -m pip install --quiet -e . datatrove hypothesis megatron-core pytest trl
REAL_READERS=1 exec "$venv/bin/python" -m pytest -m slow tests/export/test_real_readers.py "$@"
