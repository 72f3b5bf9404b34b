# SPDX-License-Identifier: LGPL-2.1-or-later
"""Real S3 servers on loopback, and buckets in them: Ceph from scripts/fetch-ceph, and MinIO."""

import ctypes
import itertools
import json
import os
import shutil
import socket
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import boto3  # type: ignore[import-untyped]
import botocore.config  # type: ignore[import-untyped]
import botocore.exceptions  # type: ignore[import-untyped]

from workloads import host
from workloads.process import Process

KEY_ID = "halite-test-key"
SECRET = "halite/test+secret:0123456789"
REGION = "us-east-1"
CEPH = host.CACHE / "ceph"

_numbers = itertools.count()


class _Daemon(Process):
    def __init__(self, environment: dict[str, str], *argv: str | Path) -> None:
        super().__init__()
        self._spawn(["setpriv", "--pdeathsig=KILL", *_with_only(environment), *argv])


def _with_only(environment: dict[str, str]) -> list[str]:
    return ["env", "-i", *(f"{name}={value}" for name, value in environment.items())]


class Server(ExitStack):
    """Use it as a context manager. It speaks HTTP on `port`, and HTTPS on `tls_port`."""

    def __init__(self) -> None:
        super().__init__()
        self._daemons: list[_Daemon] = []
        self.port, self.tls_port = host.free_port(), host.free_port()
        try:
            scratch = tempfile.TemporaryDirectory(prefix="halite-s3-", dir="/var/tmp")
            self.directory = Path(self.enter_context(scratch))
            self.certificate = self.directory / "public.crt"
            host.run(
                *"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=halite-test".split(),
                *("-addext", "subjectAltName=IP:127.0.0.1"),
                *("-keyout", self.directory / "private.key", "-out", self.certificate),
            )
            self._start()
            host.wait_for(self._answers, "the S3 server", 300, 0.2)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def missing() -> str | None:
        """What this host lacks for it, if anything."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _spawn(self, environment: dict[str, str], *argv: str | Path) -> None:
        self._daemons.append(self.enter_context(_Daemon(environment, *argv)))

    def _answers(self) -> bool:
        for daemon in self._daemons:
            daemon.require_alive()
        try:
            return all(self.client(tls).list_buckets() for tls in (False, True))
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False

    def client(self, tls: bool = False, port: int | None = None) -> Any:
        port = port or (self.tls_port if tls else self.port)
        return boto3.client(
            "s3",
            endpoint_url=f"http{'s' * tls}://127.0.0.1:{port}",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            region_name=REGION,
            verify=str(self.certificate),
            config=botocore.config.Config(
                signature_version="s3v4",
                proxies={},
                defaults_mode="legacy",
                retries={"total_max_attempts": 1},
            ),
        )


class Ceph(Server):
    """One monitor, one OSD in a sparse file, and the gateway."""

    @staticmethod
    def missing() -> str | None:
        return None if CEPH.exists() else "Ceph, which scripts/fetch-ceph unpacks"

    def _configure(self, cluster: uuid.UUID, monitor: str) -> Path:
        here = self.directory
        tls = f"ssl_certificate={self.certificate} ssl_private_key={here}/private.key"
        settings = {
            "fsid": cluster,
            "mon_host": monitor,
            **dict.fromkeys(("run_dir", "crash_dir"), here),
            **dict.fromkeys(("mon_data", "osd_data", "rgw_data"), f"{here}/$type"),
            **{f"auth_{who}_required": "none" for who in ("cluster", "service", "client")},
            **dict.fromkeys(("admin_socket", "log_file", "mon_cluster_log_file"), ""),
            "keyring": "/dev/null",
            "ms_bind_msgr1": "false",
            "ms_mon_client_mode": "crc",  # The gateway's own default needs keys.
            "erasure_code_dir": next(self._libraries("ceph/erasure-code")),
            "plugin_dir": next(self._libraries("ceph/compressor")).parent,
            "osd_class_dir": next(self._libraries("rados-classes")),
            "mon_data_avail_crit": 0,
            "paxos_propose_interval": 0.01,
            "paxos_min_wait": 0.001,
            "bluestore_block_size": 32 << 30,
            "osd_memory_target": 1 << 30,
            "osd_crush_chooseleaf_type": 0,
            "osd_mclock_skip_benchmark": "true",
            "osd_pool_default_size": 1,
            "osd_pool_default_pg_num": 1,
            "osd_pool_default_pg_autoscale_mode": "off",
            "rgw_rados_pool_pg_num_min": 1,
            "rgw_override_bucket_index_max_shards": 1,
            "rgw_thread_pool_size": 32,
            "rgw_frontends": f"beast endpoint=127.0.0.1:{self.port} tcp_nodelay=1 "
            f"ssl_endpoint=127.0.0.1:{self.tls_port} {tls}",
        }
        lines = (f"{name} = {value}\n" for name, value in settings.items())
        osd = "[osd]\npublic_addr = 127.0.0.1\ncluster_addr = 127.0.0.1\n"
        (here / "ceph.conf").write_text(f"[global]\n{''.join(lines)}{osd}")
        return here / "ceph.conf"

    @staticmethod
    def _libraries(name: str) -> Any:
        places = (root / "usr/lib/x86_64-linux-gnu" / name for root in (CEPH, Path("/")))
        return (place for place in places if place.exists())

    @staticmethod
    def _add_osd(configuration: Path, osd: uuid.UUID) -> None:
        """What "ceph osd new" does, which would take its Python modules."""
        rados, cluster = ctypes.CDLL("librados.so.2"), ctypes.c_void_p()
        command = ctypes.c_char_p(json.dumps({"prefix": "osd new", "uuid": str(osd)}).encode())
        one, none = ctypes.c_size_t(1), ctypes.c_size_t(0)
        failed = (
            rados.rados_create(ctypes.byref(cluster), None)
            or rados.rados_conf_read_file(cluster, bytes(configuration))
            or rados.rados_connect(cluster)
            or rados.rados_mon_command(cluster, ctypes.byref(command), one, b"", none, *[None] * 4)
        )
        rados.rados_shutdown(cluster)
        if failed:
            raise OSError(-failed, "cannot add Ceph's OSD")

    def _start(self) -> None:
        cluster, osd, port = uuid.uuid4(), uuid.uuid4(), host.free_port()
        monitor, monitors = f"[v2:127.0.0.1:{port}]", self.directory / "monmap"
        configuration = self._configure(cluster, monitor)
        libraries = [CEPH / "lib/x86_64-linux-gnu", CEPH / "usr/lib", *self._libraries("")]
        environment = {
            "PATH": f"{CEPH}/usr/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": ":".join(map(str, [*libraries, *self._libraries("ceph")])),
            "CEPH_CONF": str(configuration),
        }

        def run(*argv: str | Path) -> None:
            host.run(*_with_only(environment), *argv)

        def accepts() -> bool:
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        for name in ("osd", "client"):
            (self.directory / name).mkdir()
        run("monmaptool", "--create", "--fsid", str(cluster), "--addv", "a", monitor, monitors)
        run("ceph-mon", "-i", "a", "--mkfs", "--monmap", monitors)
        self._spawn(environment, "ceph-mon", "-f", "-i", "a")
        host.wait_for(accepts, "Ceph's monitor")
        self._add_osd(configuration, osd)
        run("ceph-osd", "-i", "0", "--mkfs", "--osd-uuid", str(osd))
        self._spawn(environment, "ceph-osd", "-f", "-i", "0")
        user = ("--uid=test", "--display-name=test", "--access-key", KEY_ID, "--secret", SECRET)
        run("timeout", "300", "radosgw-admin", "user", "create", *user)
        self._spawn(environment, "radosgw", "-f")


class MinIO(Server):
    """A process speaks only one protocol, so there are two, which share no bucket."""

    @staticmethod
    def missing() -> str | None:
        return None if shutil.which("minio") else "minio on the PATH; see workloads/README.md"

    def _start(self) -> None:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        for port, certificates in ((self.port, "none"), (self.tls_port, ".")):
            options = (
                f"--address=127.0.0.1:{port}",
                f"--certs-dir={self.directory / certificates}",
            )
            data = self.directory / str(port)
            self._spawn(environment, "minio", "server", *options, data)


SERVERS: dict[str, type[Server]] = {"ceph": Ceph, "minio": MinIO}


def rclone_copy(endpoint: str) -> list[str]:
    """The start of a command, in which a bucket is :s3:NAME."""
    settings = {"PROVIDER": "Other", "ENDPOINT": endpoint, "REGION": REGION}
    settings |= {"ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET}
    return [
        *("env", "-u", "AWS_CA_BUNDLE", *(f"RCLONE_S3_{k}={v}" for k, v in settings.items())),
        *"rclone copy --transfers=8 --no-check-dest --s3-no-check-bucket --s3-no-head".split(),
    ]


class Bucket:
    """A new one, as another client than Halite sees it."""

    def __init__(self, server: Server, tls: bool = False, **options: Any) -> None:
        self.server, self.tls = server, tls
        self.name = f"bucket-{next(_numbers)}"
        self.port = server.tls_port if tls else server.port
        self.client = server.client(tls)
        self.client.create_bucket(Bucket=self.name, **options)

    def environment(self, port: int) -> dict[str, str]:
        """For Halite to reach it through that port."""
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http{'s' * self.tls}://127.0.0.1:{port}",
            "AWS_CA_BUNDLE": str(self.server.certificate),
        }

    def sizes(self) -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}

    def get(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())

    def put(self, key: str, data: bytes) -> None:
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def remove(self, key: str) -> None:
        self.client.delete_object(Bucket=self.name, Key=key)
