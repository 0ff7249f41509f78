"""A library's C extension outlives the modules that pytester drops between a user's runs."""

import subprocess
import sys

TWICE = """
import sys

for _ in range(2):
    from pytest_modelhealth.spec.config.yaml_format import parse_yaml

    print(parse_yaml("model: {width: 1e-3}", "a.yaml"))
    for name in [name for name in sys.modules if name.startswith(("yaml", "pytest_modelhealth"))]:
        del sys.modules[name]
"""


def test_yaml_reads_the_same_after_it_is_imported_again():
    done = subprocess.run([sys.executable, "-c", TWICE], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["{'model': {'width': 0.001}}"] * 2, done.stderr
