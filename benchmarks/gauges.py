"""What a process holds. Linux only."""

import gc
import json
import os
import urllib.request
from pathlib import Path


def resident_bytes(pid="self"):
    gc.collect()
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(pid):
    """Of the threads that it has now, to the nanosecond."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def ask_server(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return json.load(response)
