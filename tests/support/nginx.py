"""Real nginx on loopback, running what `tokenferry deploy nginx` prints."""

import contextlib
import os
import pwd
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import trustme

from tests.support.debian import PACKAGES, from_package
from tests.support.ports import free_port
from tests.support.processes import run
from tests.support.programs import program

SYSTEM_NGINX = Path(PACKAGES["nginx"])

_MAIN = """
daemon off;
{user}
worker_processes {workers};
worker_rlimit_nofile 16384;
pid {folder}/nginx.pid;
error_log {folder}/error.log notice;
events {{ worker_connections 16000; }}
http {{
    {temporary}
    access_log {folder}/other-sites.log;
    sendfile on; tcp_nopush on; gzip on;  # as in Debian's nginx.conf
    include {folder}/site.conf;
}}
"""


def free_ports(count):
    return [free_port() for _ in range(count)]


def _wait(condition, explain):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)


class Nginx:
    def __init__(self, binary, folder, path):
        self.folder = folder
        self.port, self.http_port = free_ports(2)
        self.url = f"https://localhost:{self.port}{path}"
        #: The authority that signed its certificate: for SSL_CERT_FILE.
        self.ca_file = str(folder / "ca.pem")
        self.command = [binary, "-p", folder, "-c", folder / "nginx.conf", "-e", "error.log"]
        self.pid = None

    @property
    def tls(self):
        """A new context each time, because HTTP clients set their ALPN on it."""
        return ssl.create_default_context(cafile=self.ca_file)

    @property
    def logs(self):
        return "".join(log.read_text(errors="replace") for log in self.folder.glob("*.log"))

    def processes(self):
        master = psutil.Process(self.pid)
        return [master, *master.children()]

    def reload(self):
        """Returns once the old workers have stopped accepting."""
        before = self.logs.count("gracefully shutting down")
        subprocess.run([*self.command, "-s", "reload"], check=True, capture_output=True)
        _wait(lambda: self.logs.count("gracefully shutting down") > before, lambda: self.logs)


@contextlib.contextmanager
def nginx(*relays, path="", flags=(), edit=str, binary=None, workers=1, **certificate):
    """Run nginx in front of `relays`: URLs, HOST:PORT or unix:PATH.

    `flags` go to `deploy nginx`, `edit` changes the text that it prints, and `certificate` goes to
    trustme. `binary` is conda-forge's nginx unless given.
    """
    if binary == SYSTEM_NGINX:
        from_package("nginx")
    # The launcher in bin/ forces its own prefix.
    binary = binary or program("nginx").parents[1] / "sbin" / "nginx"
    with tempfile.TemporaryDirectory() as name:
        proxy = Nginx(binary, folder := Path(name), path)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(proxy.ca_file)
        names = certificate.pop("names", ("localhost", "127.0.0.1"))
        issued = authority.issue_cert(*names, **certificate)
        issued.private_key_and_cert_chain_pem.write_to_path(pem := folder / "site.pem")
        printed = run(
            *("deploy", "nginx", "--domain", proxy.url, "--listen", "127.0.0.1"),
            *("--http-port", proxy.http_port, "--cert", pem, "--cert-key", pem),
            *("--access-log", folder / "access.log", *flags),
            *(f"--upstream={relay}" for relay in relays),
        )
        assert printed.returncode == 0, printed.stderr
        (folder / "site.conf").write_text(edit(printed.stdout))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(
            _MAIN.format(
                folder=folder,
                workers=workers,
                # Under root its workers would become nobody, who may not read the test's folders.
                user=f"user {pwd.getpwuid(0).pw_name};" if os.geteuid() == 0 else "",
                temporary=" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds),
            )
        )
        with open(folder / "stderr.log", "w") as log:
            process = subprocess.Popen(proxy.command, stdout=log, stderr=log)
        proxy.pid = process.pid
        try:
            _wait(
                lambda: process.poll() or "start worker process " in proxy.logs, lambda: proxy.logs
            )
            assert process.poll() is None, proxy.logs
            yield proxy
        finally:
            process.terminate()
            process.wait()
