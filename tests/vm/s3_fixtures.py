# SPDX-License-Identifier: LGPL-2.1-or-later
"""A bucket in a real server, and each host's way to it."""

import contextlib

import pytest

from workloads import s3
from workloads.s3_proxy import Proxy


@pytest.fixture(scope="session", params=["ceph", pytest.param("minio", marks=pytest.mark.slow)])
def s3_server(request):
    kind = s3.SERVERS[request.param]
    if problem := kind.missing():
        pytest.skip(f"needs {problem}")
    with kind() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3.Bucket(s3_server)


@pytest.fixture
def connect():
    """connect(libvirtd, bucket) gives that host the bucket's credentials, and returns its Proxy."""
    with contextlib.ExitStack() as stack:

        def make(libvirtd, bucket):
            proxy = stack.enter_context(Proxy(bucket.port, libvirtd.pid, tunnel=bucket.tls))
            stack.callback(setattr, libvirtd, "env", libvirtd.env)
            libvirtd.env = libvirtd.env | bucket.environment(proxy.port)
            return proxy

        yield make
