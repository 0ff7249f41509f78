#!/usr/bin/env bash
# Runs the fairseq example against the real fairseq-train. fairseq needs an older Python, so it gets
# a conda-forge environment of its own, which is made on first use. Needs micromamba or conda.
# Usage: [PYTHON=python3] [FAIRSEQ_ENV=folder] scripts/test-fairseq.sh [pytest arguments]
set -euo pipefail

python=${PYTHON:-python3}
environment=${FAIRSEQ_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/modelhealth/fairseq}
cd "$(dirname "$0")/.."

if [[ ! -x $environment/bin/fairseq-train ]]; then
    installer=$(command -v micromamba || command -v conda) || {
        echo "Install micromamba or conda, or set FAIRSEQ_ENV to an environment with fairseq." >&2
        exit 2
    }
    "$installer" create -y -p "$environment" -c conda-forge python=3.10 fairseq "pytorch=*=cpu*"
fi

FAIRSEQ_TRAIN=$environment/bin/fairseq-train exec "$python" -m pytest examples/stacks/fairseq "$@"
