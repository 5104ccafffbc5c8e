"""The rig's own checks must be able to fail."""

import sys

import pytest

from tests.namespaces import Network, wait_until

pytestmark = pytest.mark.system


def test_the_rig_cuts_counts_strays_and_ends_what_is_left(tmp_path):
    with Network(tmp_path) as network:
        near, far = network.host("near"), network.host("far")
        listener = far.start(sys.executable, "-m", "http.server", "--bind", far.address, 8000)

        def reaches(host, seconds=30):
            dial = f"import socket; socket.create_connection(('far', 8000), {seconds})"
            return not host.run(sys.executable, "-c", dial, check=False).returncode

        wait_until(lambda: reaches(near))
        near.cut()
        assert not reaches(near, 0.5)
        near.mend()
        assert reaches(near)
        assert (near.unroutable(), list(far.processes())) == (0, [listener.pid])

        apart = network.host("apart", bridged=False)
        assert not reaches(apart)
        assert apart.unroutable() > 0
    assert listener.poll() is not None
    assert not far.processes()
