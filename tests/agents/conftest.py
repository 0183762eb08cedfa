import pytest

from tests.support.agents import Model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("hermes"))
