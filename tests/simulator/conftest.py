import pytest

from tests import devices
from tests.simulator import install

# A simulated device would be seen by every other test in the process, so these run apart.
collect_ignore_glob = [] if devices.IS_SIMULATED else ["test_*"]


@pytest.fixture
def simulator():
    devices.gpu_device()
    return install(devices.GPU)
