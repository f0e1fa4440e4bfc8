import functools

import pytest
from chats import small_tokenizer

from tokenmill import Tokenizer


@pytest.fixture(scope="session")
def small():
    return small_tokenizer()


@pytest.fixture(scope="session")
def loaded(real_tokenizer):
    return functools.cache(lambda name: Tokenizer.load(real_tokenizer(name)))
