"""Choosing checkpoints, laying out a grid, and the worker's part in previews."""

import dataclasses
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import typst
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from PIL import Image
from support.training import assert_same_state, claimed, events, train_here

from trainer_core.data.lettering import letter
from trainer_core.errors import UserError
from trainer_core.events import append_event, new_event
from trainer_core.previews.cells import is_rendered, save_picture
from trainer_core.previews.grid import MAX_PIXELS, draw_grid
from trainer_core.previews.labels import MAX_LABEL_LENGTH, shorten_labels
from trainer_core.previews.order import Order, place_order
from trainer_core.previews.record import Record, build_preview_group, preview_event
from trainer_core.previews.series import Checkpoint, Series, series_of_files
from trainer_core.previews.settings import DEV, KLEIN_DISTILLED, PreviewSettings
from trainer_core.previews.table import columns_of, parse_seeds, parse_strengths, row_labels, rows_of
from trainer_core.runs import Run
from trainer_core.train import previewing
from trainer_core.train.job import work
from trainer_core.weights.base import open_base


def series(name="cat", trigger="ohwx", folder=Path("cat")):
    run = Run(folder)
    checkpoints = [Checkpoint(run.lora_path(name, step), step, trigger, run) for step in (250, 500, 750, 1000, 1013)]
    return Series(name, checkpoints, run)


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("", [250, 500, 750, 1000, 1013]),
        ("Last 2", [1000, 1013]),
        ("last, step 250, best", [250, 750, 1013]),
        ("300 - 1000", [500, 750, 1000]),
        ("every 500", [500, 1000]),
        ("*50.safetensors, cat-000250", [250, 750]),
    ],
)
def test_words_choose_checkpoints(tmp_path, words, steps):
    for step, loss in ((0, 0.1), (500, 0.5), (750, 0.4), (1000, None)):
        append_event(Run(tmp_path).events_path, new_event("checkpoint", step=step, held_out_loss=loss))
    assert [each.step for each in series(folder=tmp_path).choose(words)] == steps


@given(st.text("0123456789-,.; *[]lastevry\n٣e", max_size=14))
def test_any_typing_gives_a_result_or_a_message(text):
    for parse in (series().choose, parse_seeds, parse_strengths):
        try:
            found = parse(text)
        except UserError:
            continue
        assert len(set(found)) == len(found) <= 1024


@pytest.mark.parametrize("text", ["0,5", "0,5; 0,75", "nan", "1e9", "half"])
def test_strengths_that_could_be_misread_are_refused(text):
    assert parse_strengths("0.5,0.75, 1 -1") == [0.5, 0.75, 1, -1]
    with pytest.raises(UserError, match="strengths"):
        parse_strengths(text)


@pytest.mark.parametrize(
    "names",
    [
        ["cat_v2_000000250", "cat_v2_000001000", "cat_v2"],
        ["cat-step00000900", "cat-step00001000", "cat"],
        ["cat_9_steps", "cat_10_steps", "dog-000001"],
        ["9", "10", "final"],
        ["name_250_steps_00001_", "name_500_steps_00002_", "name_1000_steps_00003_"],
        ["cat2026-01-02_10-00-00-save-900-8-99", "cat2026-01-02_10-09-00-save-1000-9-3", "cat"],
    ],
)
def test_other_trainers_files_come_in_the_order_of_training(names, tiny_model):
    found = series_of_files("theirs", [tiny_model, *(Path(f"{name}.safetensors") for name in sorted(names))])
    assert [each.label for each in found.checkpoints] == names


def test_comfyui_file_counter_is_not_a_step():
    paths = [Path(f"name_{step}_steps_0000{index}_.safetensors") for index, step in enumerate((250, 500, 1000), 1)]
    checkpoints = series_of_files("theirs", paths)
    assert [checkpoint.path for checkpoint in checkpoints.choose("500, last")] == paths[1:]


def test_last_is_the_newest_file_among_those_without_a_step(tmp_path):
    for modification_time, name in enumerate(("zebra", "ant", "moth")):
        (tmp_path / f"{name}.safetensors").touch()
        os.utime(tmp_path / f"{name}.safetensors", (modification_time, modification_time))
    assert series_of_files("theirs", tmp_path.iterdir()).choose("last")[0].label == "moth"


def test_long_column_labels_keep_what_differs():
    names = [
        f"{'portrait_of_anna_' * 5}{rate}_{'rank_sixteen_' * 5}{step}" for rate in ("low", "high") for step in (5, 9)
    ]
    files = series_of_files("theirs", [Path(f"{name}.safetensors") for name in names])
    chosen = [(files, checkpoint) for checkpoint in files.checkpoints]
    for column in columns_of(chosen, rows_of(["a cat"], [0], [1.0]), Path("loose"), False):
        assert len(column.label) <= MAX_LABEL_LENGTH
        assert ("low" if "low" in column.checkpoint.label else "high") in column.label
        assert column.label.endswith(str(column.step))


def test_column_labels_name_their_series_if_there_are_several():
    names = ("lr_low/checkpoints", "lr_high/checkpoints")
    all_series = [series_of_files(name, [Path(name, "cat-100.safetensors")]) for name in names]
    chosen = [(series, series.checkpoints[0]) for series in all_series]
    columns = columns_of(chosen, rows_of(["a cat"], [0], [1.0]), Path("loose"), False)
    assert [column.label for column in columns] == ["lr_low/checkpoints\ncat-100", "lr_high/checkpoints\ncat-100"]


@examples(max_examples=20)
@given(st.lists(st.text("ab_1", max_size=3).map(lambda text: text.join(["ab_" * 12] * 3)) | st.text(max_size=40)))
def test_shorten_labels_keeps_different_labels_different(labels):
    assert len(set(shorten_labels(labels).values())) == len(set(labels))


def test_record_logs_each_image_once_for_each_group_of_settings(tmp_path):
    run = Run(tmp_path)
    for width, prompt in [(64, "cat"), (128, "cat"), (64, "dog"), (64, "cat"), (128, "cat")]:
        group = build_preview_group(PreviewSettings(width=width).recipe(DEV), "dev.gguf", 0, "inputs")
        Record(run).add(preview_event(run, 5, False, group, [(tmp_path / f"{width}-{prompt}.png", prompt, 0)]))
    first, second, third = events(run, "preview")
    assert first["group"] == third["group"] != second["group"]
    assert second["group_label"] == "128x512, 20 steps of euler, guidance 4, dev.gguf"


def test_each_run_gets_its_own_trigger_and_labels_say_what_differs():
    chosen = [(one, one.checkpoints[0]) for one in (series(), series("dog", "sks", Path("dog")))]
    rows = rows_of(["[trigger] asleep"], [1, 2], [1.0])
    columns = columns_of(chosen, rows, Path("loose"), True)
    assert [column.label for column in columns] == ["no LoRA", "cat\nstep 250", "dog\nstep 250"]
    assert [column.cells[0].prompt for column in columns] == ["ohwx asleep", "ohwx asleep", "sks asleep"]
    assert row_labels(rows, columns) == (["seed 1", "seed 2"], ["[trigger] asleep", "strength 1"])


@given(st.integers(4, 256), st.integers(4, 256), st.integers(2, 64))
def test_a_quick_preview_is_never_larger_than_the_training_pictures(tiny_model, across, down, side):
    settings = PreviewSettings(width=16 * across, height=16 * down, sampling_steps=4)
    recipe = settings.quick_recipe(KLEIN_DISTILLED, open_base(tiny_model), 32 * side)
    assert recipe.width * recipe.height <= (32 * side) ** 2 or min(recipe.width, recipe.height) == 16
    assert (recipe.width, recipe.height) == (16 * across, 16 * down) or across * down > 4 * side**2
    assert recipe.steps == 20


def ink(text, width=400):
    return np.array(letter([text], width, 24, 1)[0].convert("L")) > 128


@pytest.mark.parametrize(
    ("one", "other", "fonts"),
    [
        ("сова", "луга", ("",)),
        ("بومة", "ليلا", ("DejaVu Sans", "Arabic", "Segoe UI", "Arial")),
        ("草原", "猫犬", ("CJK", "WenQuanYi", "YaHei", "PingFang")),
        ("घास", "मोर", ("Devanagari", "Nirmala")),
    ],
)
def test_labels_have_letters_and_not_boxes(one, other, fonts):
    if not any(font in family for family in typst.Fonts().families() for font in fonts):
        pytest.skip("no font for this script is installed")
    boxes = ink("\U0010fff0" * len(one))
    assert len({ink(one).tobytes(), ink(other).tobytes(), boxes.tobytes()}) == 3


def test_arabic_is_joined_and_starts_at_the_right():
    columns = np.flatnonzero(ink("سسسس").any(0))
    assert columns[0] > 200
    assert np.diff(columns).max() == 1


@examples(max_examples=25)
@given(st.text(max_size=300) | st.sampled_from(['#read("x")', '"); #panic()', "$ *a* \\", "\ud800", "x" * 9000]))
def test_any_label_stays_text_and_within_its_lines(text):
    (label,) = letter([text], 150, 12, 3)
    assert label.width == 150
    assert label.height <= 12 * 5


def test_a_grid_holds_its_cells_unchanged_and_a_huge_one_is_reduced(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (192, 256, 3), dtype=np.uint8)
    save_picture(path := tmp_path / "cell.png", Image.fromarray(pixels))
    grid = draw_grid("title", ["a", "b"], ["row"], [["does not fit"], [path]], (256, 192))
    assert all(row.tobytes() in grid.tobytes() for row in pixels)
    huge = draw_grid("", ["a"] * 8, ["b"] * 8, [["unfit"] * 8] * 8, (2048, 2048))
    assert huge.width * huge.height < 1.3 * MAX_PIXELS
    assert is_rendered(path)
    path.write_bytes(path.read_bytes()[:-99])
    assert not is_rendered(path)


def train_with(settings, folder, on_event=lambda run, event: None, **previews):
    """One worker's job, under a Train node's order."""
    with claimed(settings, folder) as run:
        asked = PreviewSettings(width=64, height=64, sampling_steps=2, **previews)
        place_order(run, Order(asked, asked.recipe(DEV), [1, 0.5, 0], [run.samples()[0].text], None, []))
        work(run.folder, settings.steps, False, threading.Event(), lambda line: on_event(run, json.loads(line)))
    return run


@pytest.mark.parametrize("plan", ["auto", "lean"])
def test_pauses_and_quick_previews_leave_the_result_as_it_is(settings, tmp_path, plan):
    settings = dataclasses.replace(settings, memory_plan=plan)
    for _ in range(3):
        run = train_with(settings, tmp_path / "previewed", every=2, quick_every=1)
    assert [(end["step"], end["paused"]) for end in events(run, "end")] == [(2, True), (4, True), (6, False)]
    assert_same_state(run, train_here(settings, tmp_path / "plain"))


def test_a_quick_preview_that_runs_out_of_memory_changes_no_plan(settings, tmp_path, monkeypatch):
    def follow(*arguments):
        raise torch.OutOfMemoryError("too large")

    monkeypatch.setattr(previewing, "follow", follow)
    run = train_with(settings, tmp_path / "run", every=0, quick_every=3)
    notes = [event["message"] for event in events(run, "note")]
    assert run.step == 6
    assert sum("Training goes on" in note for note in notes) == 3
    assert not any("redone" in note for note in notes)


def test_a_stop_during_a_quick_preview_saves_that_step(settings, tmp_path):
    def stop(run, event):
        if event.get("message") == "Quick preview of step 3":
            (run.folder / "STOP_NOW").touch()

    run = train_with(settings, tmp_path / "run", stop, every=0, quick_every=3)
    assert (run.step, events(run, "end")[0]["paused"], run.latents_path(3).exists()) == (3, False, False)


def test_a_worker_after_one_that_died_drawing_draws_no_more(settings, tmp_path):
    run = train_with(settings, tmp_path / "run", lambda run, event: run.drawing_path.touch(), every=0, quick_every=3)
    assert run.step == 6
    assert not list(run.state_folder.glob("*.latents"))


def test_the_command_line_ignores_an_old_order_and_answers_preview_now(settings, tmp_path):
    run = train_with(settings, tmp_path / "run", every=2)
    train_here(settings, run.folder, lambda event: event.get("step") == 3 and (run.folder / "PREVIEW_NOW").touch())
    assert run.step == 6
    assert [event["message"] for event in events(run, "note")].count(previewing.UNWIRED) == 1
