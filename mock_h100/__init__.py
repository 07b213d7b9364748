"""A mock H100, on which a CUDA build of torch runs without a GPU. docs/mock.md says what it can and cannot show."""
