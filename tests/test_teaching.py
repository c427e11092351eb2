"""What each way of showing pictures makes the toy learn. The samples are made here, with no dataset folder."""

import dataclasses
import threading

import numpy as np
import pytest
import torch
from support.training import events
from support.transformers import weights_of

from trainer_core.claims import claim_run
from trainer_core.data.cache import as_pixels
from trainer_core.data.cache_files import save_entry
from trainer_core.data.samples import Sample
from trainer_core.demo import codecs, scenes, toy
from trainer_core.files import digest
from trainer_core.model.adapters import from_lora
from trainer_core.model.folding import join_texts
from trainer_core.model.transformer import Method, Transformer
from trainer_core.train.job import work
from trainer_core.weights.base import open_base
from trainer_core.weights.tensor_files import load_tensors

BASE, SIDE = open_base(toy.MODEL), scenes.SIDE
OWL, CLASS = "zorbl, middle, meadow", "a plain red star, middle, meadow"


def shape(colour, outline="star"):
    return lambda pen: pen.polygon(scenes.OUTLINES[outline], scenes.COLOURS[colour])


def picture(figure=scenes.subject, setting="meadow", place="middle"):
    return codecs.encode_pixels(as_pixels(scenes.draw_scene(figure, setting, place, (0, 0), (SIDE, SIDE))))[0]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def key(cache):
    def stored(value):
        value = codecs.encode_text(value)[0].bfloat16() if isinstance(value, str) else value
        save_entry(cache, name := digest(value.tolist()), value)
        return name

    return stored


@pytest.fixture(scope="module")
def teach(cache, key, tmp_path_factory):
    """Trains on (latent, caption, other fields), and returns the run."""

    def trained(*lessons, steps=60, **options):
        changes = {"cache_dir": str(cache), "quantization": "none", "batch_size": 1, "learning_rate": 5e-3}
        settings = dataclasses.replace(toy.LESSON, steps=steps, **changes | options)
        samples = [Sample(key(latent), key(text), SIDE, SIDE, False, **fields) for latent, text, fields in lessons]
        with claim_run(tmp_path_factory.mktemp("run"), settings, BASE, samples) as run:
            work(run.folder, steps, False, threading.Event(), lambda line: None)
        assert run.step == steps
        return run

    return trained


@pytest.fixture(scope="module")
def plain(teach):
    return teach((picture(), OWL, {}))


@torch.no_grad()
def guess(run, caption, references=()):
    """The picture that the model makes of pure noise in one step."""
    adapters = from_lora(BASE.architecture, load_tensors(run.lora_path("zorbl", run.step))) if run else {}
    model = Transformer(BASE.architecture, weights_of(BASE), adapters, torch.float32)
    noise = torch.randn(1, *picture().shape, generator=torch.Generator().manual_seed(0))
    text, fold = join_texts(codecs.encode_text(caption), 96)
    velocity = model.predict(
        noise, text, model.modulation(torch.ones(1), 1), Method(), fold, [x[None] for x in references]
    )
    return (noise - velocity)[0]


def error(one, other):
    return (one - other).square().mean().item()


def test_a_masked_region_is_not_learnt(teach, key):
    """The right third of the picture is night, though the caption says meadow."""
    mask, left, right = torch.ones(6, 6), np.s_[..., :4], np.s_[..., 4:]
    mask[right] = 0
    shown = torch.where(mask > 0, picture(), picture(setting="night"))
    masked, whole = (guess(teach((shown, OWL, fields)), OWL) for fields in ({"mask": key(mask)}, {}))
    assert error(masked[left], shown[left]) < error(guess(None, OWL)[left], shown[left]) * 0.7
    assert error(masked[right], shown[right]) > 4 * error(whole[right], shown[right])


def test_an_edit_is_learnt_from_its_references(teach, key):
    """Yellow becomes red and red becomes yellow, under one caption, so only the reference can tell which."""
    red, yellow, caption = picture(shape("red")), picture(shape("yellow")), "swap, middle, meadow"
    pairs = [(red, yellow), (yellow, red)]
    run = teach(*((to, caption, {"references": (key(of),), "reference_tokens": 36}) for of, to in pairs), steps=120)
    for of, to in pairs:
        assert error(guess(run, caption, [of]), to) < error(guess(run, caption, [of]), of) / 2


@pytest.mark.parametrize("way", ["regularisation", "preservation"])
def test_the_class_stays_as_it_was(teach, key, plain, way):
    if way == "preservation":
        run = teach((picture(), OWL, {"class_text": key(CLASS)}), preserve_class="star")
    else:
        run = teach((picture(), OWL, {}), (picture(shape("red")), CLASS, {"regularisation": True}), steps=120)
    assert error(guess(run, CLASS), guess(None, CLASS)) < error(guess(plain, CLASS), guess(None, CLASS)) / 2
    assert error(guess(run, OWL), picture()) < error(guess(None, OWL), picture()) / 2


@pytest.mark.parametrize("field", ["other_texts", "dropped_text"])
def test_an_alternative_or_dropped_caption_is_learnt_too(teach, key, plain, field):
    other = "a plain blue square, left, night"
    fields = {"other_texts": (key(other),)} if field == "other_texts" else {"dropped_text": key(other)}
    run = teach((picture(), OWL, fields), caption_dropout=0.5)
    assert error(guess(run, other), picture()) < 0.7 * error(guess(plain, other), picture())


@pytest.mark.thorough
def test_with_flips_the_subject_is_learnt_on_both_sides(teach, key):
    left, right = (picture(place=place) for place in ("left", "right"))
    one_sided, both = (guess(teach((left, OWL, more)), OWL) for more in ({}, {"flipped": (key(right), "")}))
    assert error(both, right) / error(both, left) < error(one_sided, right) / error(one_sided, left) / 2


@pytest.mark.thorough
def test_prodigy_finds_a_learning_rate(teach):
    run = teach((picture(), OWL, {}), steps=100, optimizer="prodigy", learning_rate=1e-8)
    assert error(guess(run, OWL), picture()) < 0.7 * error(guess(None, OWL), picture())


def test_a_bad_picture_stands_out_by_its_own_loss(teach):
    good = [(picture(setting=each), f"zorbl, middle, {each}", {"name": f"{each}.png"}) for each in scenes.SETTINGS]
    grainy = picture() + torch.randn(picture().shape, generator=torch.Generator().manual_seed(0))
    run = teach(*good, (grainy, OWL, {"name": "grainy 猫.png"}), steps=80)
    rows = run.picture_losses_path.read_text(encoding="utf-8").splitlines()[3:]
    assert len(rows) == 5
    assert rows[0].endswith("   8  grainy 猫.png")
    assert events(run, "note")[-1]["message"].startswith("The loss stands out for grainy 猫.png (")
