import pytest


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from tiny_models import make_model

    return make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, base):
    from tiny_models import make_dataset

    return make_dataset(tmp_path_factory.mktemp("dataset") / "data", base)


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Threads only slow tiny models down."""
    import torch

    torch.set_num_threads(1)
