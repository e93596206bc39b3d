import pytest

from sbitool import BoxUniform


@pytest.fixture
def box():
    return BoxUniform([0.0, 0.0], [1.0, 1.0])
