import pytest
from release import artifacts


@pytest.fixture(scope="session", params=artifacts.RELEASES, ids=lambda release: release.name)
def stored(request, tmp_path_factory):
    """The folder of what a release stored. Copy a part before changing it."""
    return artifacts.unpack(request.param, tmp_path_factory.mktemp("stored"))
