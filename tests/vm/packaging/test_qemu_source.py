# SPDX-License-Identifier: LGPL-2.1-or-later
"""The build follows Debian's source of QEMU. Real apt and dpkg, against an archive on loopback."""

import functools
import hashlib
import http.server
import os
import subprocess
import threading

import pytest

from workloads import host

SUITES = {"trixie": "debian", "trixie-updates": "debian", "trixie-security": "security"}
DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
FETCH = """
set -euo pipefail
. scripts/lib/common.sh
. scripts/lib/qemu-source.sh
fetch_qemu
cat "$pristine/code"
"""


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        del self.headers["If-Modified-Since"]  # Files change several times a second here.
        return super().send_head()


def checksum_line(path, name):
    return f" {hashlib.sha256(path.read_bytes()).hexdigest()} {path.stat().st_size} {name}\n"


class Archive:
    """Debian's main and security archives, and a machine whose apt uses them."""

    def __init__(self, directory, gpg):
        self.directory, self.gpg = directory, gpg
        for suite in SUITES:
            self.index(suite, "")
        handler = functools.partial(Handler, directory=directory)
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        (directory / "keyring.gpg").write_bytes(gpg("--export", "archive"))
        (directory / "apt.conf").write_text(
            f'Dir::Etc::SourceList "{directory}/sources.list"; Dir::Etc::SourceParts "/dev/null";\n'
            'Acquire::http::Proxy "DIRECT"; Acquire::Retries::Delay "false";\n'
        )
        self.use("debian bookworm", "security bookworm-security")

    def use(self, *places):
        lines = (f"deb http://127.0.0.1:{self.server.server_port}/{p} main\n" for p in places)
        (self.directory / "sources.list").write_text("".join(lines))

    def go_offline(self):
        self.server.shutdown()
        self.server.server_close()

    def index(self, suite, sources, signer="archive"):
        dist = self.directory / SUITES[suite] / "dists" / suite
        listing = dist / "main/source/Sources"
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(sources)
        release = f"Codename: {suite}\nDate: Sat, 09 Aug 2025 00:00:00 UTC\nSHA256:\n"
        release += checksum_line(listing, "main/source/Sources")
        signed = self.gpg("--clearsign", "--local-user", signer, input=release.encode())
        (dist / "InRelease").write_bytes(signed)

    def publish(self, suite, version, signer="archive"):
        """A QEMU whose one patch puts `version` into the file "code". Returns its directory."""
        upstream = version.split("-")[0]
        pool = self.directory / SUITES[suite] / version
        files = {
            "VERSION": upstream,
            "code": "upstream",
            "debian/source/format": "3.0 (quilt)",
            "debian/control": "Source: qemu\n\nPackage: qemu\nArchitecture: any",
            "debian/changelog": f"qemu (1:{version}) trixie; urgency=high\n\n  * Fix.\n\n"
            " -- Test <root@localhost>  Sat, 09 Aug 2025 00:00:00 +0000",
            "debian/patches/series": "fix",
            "debian/patches/fix": f"--- a/code\n+++ b/code\n@@ -1 +1 @@\n-upstream\n+{version}",
        }
        for name, text in files.items():
            (pool / "qemu" / name).parent.mkdir(parents=True, exist_ok=True)
            (pool / "qemu" / name).write_text(text + "\n")
        build = f"tar --exclude=debian -czf qemu_{upstream}.orig.tar.gz qemu; dpkg-source -b qemu"
        subprocess.run(["sh", "-ec", build], cwd=pool, check=True)
        sources = f"Package: qemu\nBinary: qemu\nVersion: 1:{version}\nDirectory: {version}\n"
        sources += "Checksums-Sha256:\n"
        sources += "".join(checksum_line(path, path.name) for path in pool.glob("qemu_*"))
        self.index(suite, sources, signer)
        return pool

    def fetch(self, **settings):
        env = {"PATH": os.environ["PATH"], "HOME": self.directory, **settings}
        env["APT_CONFIG"] = self.directory / "apt.conf"
        script = f"mount --bind {self.directory}/keyring.gpg {DEBIAN_KEYRING} || exit\n{FETCH}"
        command = ["unshare", "--mount", "bash", "-c", script]
        return subprocess.run(command, cwd=host.ROOT, env=env, capture_output=True, text=True)

    def gives(self, code, warning=None, **settings):
        done = self.fetch(**settings)
        assert (done.returncode, done.stdout.strip()) == (0, code), done.stderr
        assert warning in done.stderr if warning else "warning" not in done.stderr, done.stderr
        return done.stderr


@pytest.fixture(scope="module")
def gpg(tmp_path_factory):
    if not os.path.exists(DEBIAN_KEYRING):
        pytest.skip("needs Debian")
    home = tmp_path_factory.mktemp("gpg")

    def run(*arguments, **options):
        command = ["gpg", "--homedir", home, "--batch", "--passphrase=", *arguments]
        return subprocess.run(command, check=True, capture_output=True, **options).stdout

    for name in ("archive", "stranger"):
        run("--quick-generate-key", name, "ed25519")
    yield run
    host.run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


@pytest.fixture
def archive(root, gpg, tmp_path):
    made = Archive(tmp_path, gpg)
    made.publish("trixie", "10.0.2-1")
    yield made
    made.go_offline()


def test_a_rebuild_picks_up_security_updates_and_point_releases(archive):
    assert "Fetching" in archive.gives("10.0.2-1")
    assert "Fetching" not in archive.gives("10.0.2-1")
    archive.publish("trixie-security", "10.0.2-1+deb13u1")
    archive.gives("10.0.2-1+deb13u1")
    archive.publish("trixie", "10.0.10-1")
    archive.gives("10.0.10-1")

    # A mirror that lags takes no fix away.
    archive.index("trixie", "")
    archive.gives("10.0.10-1")


def test_with_no_network_the_cached_source_serves_with_a_warning(archive):
    archive.gives("10.0.2-1")
    archive.go_offline()
    archive.gives("10.0.2-1", warning="may lack security updates")

    done = archive.fetch(HALITE_CACHE=archive.directory / "empty")
    assert done.returncode == 1
    assert "HALITE_QEMU_SOURCE" in done.stderr


def test_an_update_that_is_not_debians_leaves_the_cached_source(archive):
    archive.gives("10.0.2-1")
    archive.publish("trixie-security", "10.0.3-1", signer="stranger")
    archive.gives("10.0.2-1", warning="may lack security updates")

    pool = archive.publish("trixie-security", "10.0.4-1")
    (pool / "qemu_10.0.4.orig.tar.gz").write_bytes(b"something else")
    archive.gives("10.0.2-1", warning="may lack security updates")


def test_a_system_without_a_security_mirror_is_told(archive):
    archive.use("debian bookworm")
    archive.gives("10.0.2-1", warning="no security mirror")


def test_your_own_source_is_taken_again_when_it_changes(archive):
    tree = archive.directory / "own"
    tree.mkdir()
    (tree / "VERSION").write_text("10.0.7\n")
    for code in ("first", "the second"):
        (tree / "code").write_text(code)
        archive.gives(code, HALITE_QEMU_SOURCE=tree)

    (tree / "VERSION").write_text("9.2.0\n")
    done = archive.fetch(HALITE_QEMU_SOURCE=tree)
    assert done.returncode == 1
    assert "not QEMU 10.0" in done.stderr
