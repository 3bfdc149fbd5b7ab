"""A PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.ports import free_port

PASSWORD = "sw0rd-fish"


def find_programs():
    """Debian keeps them off the PATH."""
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in reversed(found) if path), None)


class Postgres:
    def __init__(self):
        self._programs = find_programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._numbers = itertools.count()
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="meshflow-postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        options = "--no-sync --no-locale -E UTF8 -U meshflow -A scram-sha-256 --pwfile password"
        self._run("initdb", *options.split())
        self.start()
        return self

    def __exit__(self, *exc_info):
        try:
            self.stop()
        finally:
            shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self):
        """Without a checkpoint, as in a crash."""
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate")

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def url(self, database="postgres"):
        return f"postgresql://meshflow:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_location(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        import psycopg

        schema = f"test{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url()}?options=-csearch_path%3D{schema}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, user=self._user, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


@contextmanager
def pgbouncer(postgres, database):
    """The URL of a pooler in transaction mode, which lends out one connection to `database`."""
    if (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        pytest.skip("pgbouncer is not installed")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "users").write_text(f'"meshflow" "{PASSWORD}"\n')
        Path(folder, "ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        options = {"cwd": folder, "user": user, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([program, "ini"], **options) as process:
            try:
                assert any("process up" in line for line in process.stderr)
                yield postgres.url(database).replace(f":{postgres.port}/", f":{port}/")
            finally:
                process.kill()
