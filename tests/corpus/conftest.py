import copy

import pytest

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.packing import Corpus


@pytest.fixture(scope="session")
def encoder(model_folder):
    encoder = Encoder(str(model_folder), 49152)
    _ = encoder.text_tokenizer  # This is built once, so that the copies in `read` share it.
    return encoder


@pytest.fixture
def read(tmp_path, encoder):
    """Returns a function that writes a file, unless `content` is None, and makes its corpus with these data flags."""

    def read(name, content=None, max_length=200, selection=None, **options):
        path = tmp_path / name
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        # A copy shares the tokenizer, which is slow to load. So it cannot take `chat_template`, which changes that.
        assert "chat_template" not in options
        with_options = copy.copy(encoder)
        with_options.options = DataOptions(**options)
        return Corpus([str(path)], with_options, max_length, tmp_path / ".cache", selection)

    return read
