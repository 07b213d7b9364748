"""Tests on the mock H100, under which `make test-cuda` runs them. Anywhere else they are not collected."""
