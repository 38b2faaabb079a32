import pytest

from .files import write_digit_datasets


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_digit_datasets(tmp_path_factory.mktemp("data"))
