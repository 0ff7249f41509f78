#!/usr/bin/env bash
# Makes the virtual environment in $VENV (default .venv). With "dev", adds what the tests need.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
level=${1:-base}

# Nothing is installed again until a file that lists dependencies changes.
stamp="$venv/installed-$level"
wanted=$(cat pyproject.toml requirements-dev*.txt pytest_modelhealth/adapters/*.[ch] | cksum)
if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then exit 0; fi

echo "Installing into $venv. The first time takes a few minutes."
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/python" -m pip install -qq "$@"; }
# The release that the documented figures and the example's baseline come from.
install torch==2.13.0
install -e .
if [ "$level" = dev ]; then
    install -r requirements-dev.txt
    install --no-deps -r requirements-dev-nodeps.txt
    install --no-deps --upgrade --target "$venv/neighbours" -r requirements-dev-neighbours.txt
fi
echo "$wanted" >"$stamp"
echo "$wanted" >"$venv/installed-base"
