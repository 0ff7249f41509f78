import sys

from pytest_modelhealth.cli import main

if __name__ == "__main__":
    sys.exit(main())
