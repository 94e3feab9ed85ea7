"""Every task option on SSH hosts that do not see the submitter's files. tests/features has the checks and the table."""

import os
import socket
import tempfile
from contextlib import closing
from functools import partial

import pytest
from features.table import CellRunner, parameters
from features.ways import CLUSTER_WAYS


@pytest.fixture(scope="module")
def runner(request, tmp_path_factory):
    """The `cluster` fixture would end the run after each test. No check harms a node, so none needs mending."""
    if "COVEY_TESTBED" not in os.environ or socket.gethostname() != "head":
        pytest.skip("needs the test bed: run `make test-cluster` as root")
    with tempfile.TemporaryDirectory(dir="/run/scratch") as unshared:
        new_workdir = partial(tempfile.mkdtemp, dir=unshared)
        new_shared_dir = partial(tmp_path_factory.mktemp, "features")
        with closing(CellRunner(request.session, new_workdir, new_shared_dir)) as runner:
            yield runner


@pytest.mark.parametrize("cell", parameters(CLUSTER_WAYS))
def test_option(runner, cell):
    runner.verify(cell)
