"""A short form of benchmarks/learning.py."""

import functools

import pytest

from benchmarks.learning import held_out_losses, learns_alike

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    return functools.cache(lambda way: held_out_losses(folder, way, seeds=3, steps=40, batch_size=1))


@pytest.mark.parametrize("way", ["folded", "folded fp8", "folded int8"])
def test_a_shortcut_ends_within_the_spread_of_the_exact_paths_seeds(losses, way):
    assert learns_alike(losses(way), losses("exact"))


@pytest.mark.parametrize("way", ["broken fold", "broken int8"])
def test_a_shortcut_that_is_broken_on_purpose_does_not(losses, way):
    assert not learns_alike(losses(way), losses("exact"))
