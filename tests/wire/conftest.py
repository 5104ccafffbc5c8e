import pytest

from bayesfed.transport.tls.authority import open_authority
from tests.wire.rig import Rig


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.close()


@pytest.fixture
def authority(tmp_path):
    with open_authority(tmp_path / "certs", create=True) as authority:
        yield authority
