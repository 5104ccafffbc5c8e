import subprocess

import pytest

from benchmarks import digests
from tests.releases.rig import ROOT, Release


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    try:
        return digests.check_out(digests.RELEASE, tmp_path_factory.mktemp("released"))
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this clone lacks the released commit {digests.RELEASE}: fetch its history")


@pytest.fixture(scope="session")
def old(released_tree, tmp_path_factory):
    with Release(released_tree, tmp_path_factory.mktemp("old")) as release:
        yield release


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    with Release(ROOT, tmp_path_factory.mktemp("new")) as release:
        yield release


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """The folder of s0.csv, s1.csv and s2.csv."""
    folder = tmp_path_factory.mktemp("data") / "tables"
    digests.write_tables(folder)
    return folder
