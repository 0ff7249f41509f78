"""Checks that a base install holds each file of the source tree, and no library of an extra."""

import sys
from importlib.metadata import distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

source = Path(sys.argv[1])
ours = distribution("pytest-modelhealth")

files = [path for path in (source / "pytest_modelhealth").rglob("*") if path.is_file()]
needed = {path.relative_to(source).as_posix() for path in files if path.suffix not in (".c", ".h")}
if missing := needed - {path.as_posix() for path in ours.files}:
    sys.exit(f"The install lacks {', '.join(sorted(missing))}.")

optional = {
    canonicalize_name(Requirement(line).name) for line in ours.requires if "extra ==" in line
}
if pulled_in := optional & {canonicalize_name(other.name) for other in distributions()}:
    sys.exit(f"The base install pulled in {', '.join(sorted(pulled_in))}.")

print("The install is complete, with no extra.")
