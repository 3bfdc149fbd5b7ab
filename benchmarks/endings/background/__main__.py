"""Ends a run with background calls at every point: `python -m benchmarks.endings.background`.

It needs the `test` extra, and exits non-zero if any case goes wrong.
"""

import sys

from benchmarks.endings import two_processes
from benchmarks.endings.background import customer, judging

if __name__ == "__main__":
    sys.exit(two_processes.main(__doc__, customer, judging.faults))
