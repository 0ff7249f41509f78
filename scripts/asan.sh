#!/usr/bin/env bash
# Runs the kernel's tests under AddressSanitizer and UndefinedBehaviorSanitizer, once as
# shipped and once without AVX2. Needs Linux and gcc. Usage: [PYTHON=python3] scripts/asan.sh
set -euo pipefail

python=${PYTHON:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

# A sanitized build cannot be imported by an ordinary process, so it stays out of the checkout.
cp -r "$root"/{pytest_modelhealth,tests,conftest.py,pyproject.toml,setup.py,README.md,LICENSE} "$copy"
cd "$copy"

# torch throws C++ exceptions, which the sanitizer can follow only with libstdc++ loaded first.
preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
sanitize="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g"
sanitized() { env -u MODELHEALTH_KERNEL LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc "$python" "$@"; }

for variant in "" -DMODELHEALTH_PORTABLE; do
    rm -rf build pytest_modelhealth/adapters/*.so
    CC=gcc CFLAGS="$sanitize $variant" "$python" setup.py --quiet build_ext --inplace
    # The build is optional and its tests would skip, so make sure that this copy loads.
    sanitized -c "
import os
from pytest_modelhealth.adapters import _kernel
assert os.path.realpath(_kernel.__file__).startswith(os.getcwd())
print('Sanitized kernel:', _kernel.INSTRUCTIONS)"
    sanitized -m pytest tests/adapters/tensors -q --capture=sys -k "kernel and not compiler"
done
