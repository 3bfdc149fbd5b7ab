"""`python -m meshflow`."""

import sys

from meshflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
