"""Tests the patches that check their own targets, and the list of tested versions."""

import re
from types import SimpleNamespace

import pytest
import torch

from deepspeed_alst.models.structure.families import swept_on
from deepspeed_alst.upstream.patching import UpstreamError, intercept, patch_attribute, wrap_method
from deepspeed_alst.upstream.versions import TESTED, warn_of_newer_versions
from tests.harness import ROOT


def pinned_in(file):
    return dict(re.findall(r"^(\S+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE))


PINNED = pinned_in("constraints.txt")


def test_a_missing_target_is_an_error():
    with pytest.raises(UpstreamError, match="Linear has no attribute forwards"):
        patch_attribute(torch.nn.Linear(1, 1), "forwards", print)


def test_a_wrapped_method_belongs_to_one_instance():
    wrapped, other = torch.nn.Identity(), torch.nn.Identity()
    wrap_method(wrapped, "forward", lambda forward, value: forward(value) + 1)
    assert (wrapped(1), other(1)) == (2, 1)


def test_an_unreached_target_is_an_error_that_hides_no_other():
    owner = SimpleNamespace(run=len)
    with pytest.raises(UpstreamError, match="run was intercepted, but never called"), intercept(owner, "run", abs):
        pass
    with pytest.raises(KeyError), intercept(owner, "run", abs):
        raise KeyError
    with intercept(owner, "run", abs):
        assert owner.run(-1) == 1
    assert owner.run is len


def test_only_a_newer_minor_version_gets_a_warning(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", f"{TESTED['torch']}.9+cu130")
    warn_of_newer_versions()
    assert not recwarn
    monkeypatch.setattr(torch, "__version__", "2.100.0")
    with pytest.warns(UserWarning, match=r"torch 2\.100\.0 \(tested to"):
        warn_of_newer_versions()


def test_tested_and_swept_versions_are_the_pinned_ones():
    newest = PINNED | pinned_in("constraints-cuda.txt")
    assert all(newest[name].startswith(f"{version}.") for name, version in TESTED.items())
    assert swept_on() == {name: PINNED[name] for name in ("torch", "deepspeed", "transformers")}
