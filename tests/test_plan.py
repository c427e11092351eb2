"""The plan fits the card, its estimate is true, and no plan changes what is learnt."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from support.training import assert_same_state, cli, events, refusal, train_here
from support.transformers import CPU, TINY, random_model, write_safetensors, write_sparse

from benchmarks.account import counted_peak, planner_for
from trainer_core.memory import room
from trainer_core.memory.estimate import GIB, Plan, Room
from trainer_core.memory.plan import Planner, streaming_order
from trainer_core.memory.streaming import Streamer
from trainer_core.model.transformer import Transformer
from trainer_core.train import setup
from trainer_core.weights.architecture import FAMILIES

DEV = FAMILIES["dev"].architecture
DEEP = dataclasses.replace(TINY, doubles=2, singles=4)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The command's answer for a full-size bf16 file."""
    folder = tmp_path_factory.mktemp("full-size")
    files = {
        key: write_sparse(folder / f"{key}-base.safetensors", family.architecture) for key, family in FAMILIES.items()
    }
    return lambda capsys, family, vram, *flags: cli(capsys, "plan", files[family], "--vram", vram, *flags)


@pytest.mark.parametrize(
    ("family", "vram", "flags", "expected"),
    [
        ("dev", 21, ("--resolution", 448, "--batch-size", 3), {"streamed": 0}),
        ("dev", 21, ("--resolution", 1024), {"streamed": 0, "storage": "qint4", "optimizer_in_ram": False}),
        ("dev", 21, (), {"storage": "qint4_g64", "optimizer_in_ram": False}),
        ("dev", 14, (), {"storage": "qint4"}),
        ("dev", 10.5, (), {"storage": "qint4"}),
        ("klein-9b", 7, (), {"streamed": 0}),
        ("dev", 45, (), {"storage": "qint8"}),
        ("dev", 92, (), {"storage": "none", "recompute": False}),
        ("klein-4b", 21, (), {"storage": "none", "recompute": False}),
    ],
)
def test_each_card_gets_a_plan(plan, capsys, family, vram, flags, expected):
    answer = plan(capsys, family, vram, *flags)
    assert answer["fits"]
    assert answer["peak_gib"] < vram
    assert {key: answer[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("vram", "flags"),
    [(5, ("--resolution", 2048)), (21, ("--quantization", "none")), (8, ("--rank", 512)), (18, ("--ram", 2.5))],
)
def test_what_cannot_fit_is_answered_with_settings_that_can(plan, capsys, vram, flags):
    answer = plan(capsys, "dev", vram, *flags)
    assert not answer["fits"]
    assert answer["nearest"] or "--ram" in flags
    for advice in answer["nearest"]:
        words = advice.replace(" with ", " ").split()
        changed = [f"--{word}" if index % 2 == 0 else word for index, word in enumerate(words)]
        assert plan(capsys, "dev", vram, *flags, *changed)["fits"]


@examples(max_examples=40)
@given(st.floats(2, 120), st.sampled_from([256, 512, 1024, 2048]), st.integers(1, 9))
def test_a_plan_fits_and_each_leaner_one_takes_less(cap, resolution, batch_size):
    planner = planner_for(DEV, "qint4", resolution, batch_size, cap)
    if chosen := planner.choose():
        assert planner.peak(chosen)[0] <= cap * GIB
        assert 1 <= chosen.micro_batch <= batch_size
        if leaner := planner.leaner(chosen):
            assert planner.peak(leaner)[0] < planner.peak(chosen)[0]
            assert leaner.micro_batch <= chosen.micro_batch
            assert set(leaner.streamed) >= set(chosen.streamed)


def test_what_folding_frees_goes_to_holding_more():
    planner = planner_for(DEV, "qint4", 448, 2, 21)
    plan = planner.choose()
    folded, more = planner.with_shortcuts(plan, stand_ins=16, eight_bit=False)
    assert more.held > plan.held
    assert folded.fits(more)
    assert not planner.fits(more)


def test_weights_are_cached_only_with_what_the_activations_leave():
    def choose_plan(cap, eight_bit):
        planner = planner_for(FAMILIES["klein-4b"].architecture, "BF16", 512, 1, cap)
        return planner.with_shortcuts(planner.choose(), eight_bit=eight_bit, fused_blocks=True)[1]

    assert choose_plan(21, eight_bit=True) == Plan("BF16", 1, recompute=False, cached_weight_block_count=25)
    assert 0 < choose_plan(14, eight_bit=True).cached_weight_block_count < 25
    assert choose_plan(10, eight_bit=True).cached_weight_block_count == 0
    assert choose_plan(21, eight_bit=False).cached_weight_block_count == 0


def test_the_estimate_counts_the_graph_pool_only_where_graphs_are_captured():
    eager_planner = planner_for(DEV, "qint4", 512, 1, 21)
    graph_planner, _ = eager_planner.with_shortcuts(eager_planner.choose(), cuda_graphs=True)
    assert graph_planner.peak(Plan("qint4", 1))[0] > eager_planner.peak(Plan("qint4", 1))[0]
    assert graph_planner.peak(Plan("qint4", 1, parked=8)) == eager_planner.peak(Plan("qint4", 1, parked=8))


def test_a_resident_model_stays_resident_after_running_out_once():
    planner = planner_for(DEV, "qint4", 512, 1, 20)
    assert not planner.leaner(planner.choose()).streamed


def test_a_cached_4_bit_model_is_not_quantized_again_for_a_finer_one(settings, tmp_path, monkeypatch):
    train_here(dataclasses.replace(settings, quantization="qint4", steps=1), tmp_path / "first")
    monkeypatch.setattr(Planner, "fits", lambda planner, plan: plan.storage.startswith("qint4"))
    run = train_here(dataclasses.replace(settings, quantization="auto", steps=1), tmp_path / "second")
    assert events(run, "plan")[0]["storage"] == "qint4"


def test_an_apus_memory_is_counted_once():
    card = planner_for(DEV, "qint4", 512, 1, 14)
    assert card.choose().streamed
    assert not dataclasses.replace(card, room=Room(14 * GIB, 14 * GIB, shared=True)).choose()
    assert not dataclasses.replace(card, room=Room(24 * GIB, 24 * GIB, shared=True)).choose().streamed


@pytest.mark.parametrize(
    ("family", "storage", "resolution", "batch_size", "cap", "stand_ins"),
    [
        ("dev", "qint4", 1024, 1, 21, 0),
        ("dev", "Q3_K", 448, 2, 21, 16),
        pytest.param("dev", "qint4", 512, 1, 10.5, 0, marks=pytest.mark.thorough),
        pytest.param("klein-9b", "Q5_K", 768, 2, 9, 0, marks=pytest.mark.thorough),
        pytest.param("klein-9b", "Q3_K", 512, 4, 7, 0, marks=pytest.mark.thorough),
        ("klein-4b", "qint8", 512, 2, 21, 0),
    ],
)
def test_the_estimate_is_within_5_percent_of_the_counted_peak(family, storage, resolution, batch_size, cap, stand_ins):
    planner = planner_for(FAMILIES[family].architecture, storage, resolution, batch_size, cap, stand_ins)
    chosen = planner.choose()
    assert planner.peak(chosen)[0] == pytest.approx(counted_peak(planner, chosen), rel=0.05)


@pytest.fixture
def deep(settings, tmp_path):
    model = write_safetensors(tmp_path / "deep.safetensors", DEEP)
    return dataclasses.replace(settings, model=str(model), quantization="qint4", steps=3, memory_plan="recompute")


@pytest.mark.parametrize(
    ("changes", "overlap"),
    [
        ({"recompute": False, "cached_weight_block_count": 4}, False),
        ({"held": 3, "unpack_once": True}, False),
        ({"optimizer_in_ram": True, "parked": 4}, False),
        ({"parked": 6}, True),
        ({"streamed": tuple(streaming_order(DEEP)[:3])}, False),
        ({"streamed": tuple(streaming_order(DEEP)[:3])}, True),
        ({"streamed": tuple(streaming_order(DEEP))}, True),
        ({"micro_batch": 1}, False),
    ],
)
def test_every_plan_learns_the_same(deep, tmp_path, monkeypatch, changes, overlap):
    plain = train_here(deep, tmp_path / "plain")
    monkeypatch.setattr(Planner, "choose", lambda planner: dataclasses.replace(Plan("qint4", 2), **changes))
    monkeypatch.setattr(
        setup, "measure_room", lambda *given: dataclasses.replace(room.measure_room(*given), overlap=overlap)
    )
    train_here(dataclasses.replace(deep, steps=2), tmp_path / "planned")
    tolerance = {"rtol": 1e-3, "atol": 2e-5} if "micro_batch" in changes else {}
    assert_same_state(train_here(deep, tmp_path / "planned"), plain, **tolerance)


@pytest.mark.parametrize(("overlap", "copies"), [(False, [0, 1, 2, 3, 2, 1, 0]), (True, [0, 1, 2, 3, 1, 0])])
def test_a_block_is_copied_at_most_once_each_way_and_ahead_of_its_use(monkeypatch, overlap, copies):
    weights, filled, fill = random_model(DEEP, "qint4", CPU), [], Streamer._fill
    expected = {layer: weight.unpack(torch.float32) for layer, weight in weights.items()}
    streamer = Streamer(DEEP, weights, CPU, torch.cpu.Stream() if overlap else None)
    streamer.stream(["single_blocks.1", "double_blocks.0"])
    streamer.stream(["single_blocks.3", "single_blocks.0"])

    def record(self, position):
        if position not in self._held.values():
            filled.append((position, self._current))
        fill(self, position)

    monkeypatch.setattr(Streamer, "_fill", record)
    for layer in [*DEEP.block_matrices(), *reversed(DEEP.block_matrices())]:
        assert weights[layer].unpack(torch.float32).equal(expected[layer])
    assert [position for position, _ in filled] == copies
    assert all((position != current) == overlap for position, current in filled[1:])


def running_out(original, calls):
    """`original`, which runs out of memory on these calls, counted from 1."""
    count = 0

    @functools.wraps(original)
    def attempt(*arguments, **options):
        nonlocal count
        result = original(*arguments, **options)
        if (count := count + 1) in calls:
            raise torch.OutOfMemoryError("HIP out of memory")
        return result

    return attempt


def test_running_out_of_memory_redoes_the_step_with_a_leaner_plan(deep, tmp_path, monkeypatch):
    deep = dataclasses.replace(deep, held_out=0, memory_plan="auto", arithmetic="exact")
    unbroken = train_here(deep, tmp_path / "unbroken")
    monkeypatch.setattr(setup, "load_weights", running_out(setup.load_weights, {1}))
    monkeypatch.setattr(Transformer, "predict", running_out(Transformer.predict, {2, 5}))
    run = train_here(deep, tmp_path / "run")
    assert sum("Out of memory" in event["message"] for event in events(run, "note")) == 3
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3]
    assert len({event["peak_bytes"] for event in events(run, "plan")}) >= 3
    assert_same_state(run, unbroken, rtol=1e-3, atol=2e-5)


def test_when_no_plan_is_lean_enough_the_steps_so_far_are_saved(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(Transformer, "predict", running_out(Transformer.predict, range(3, 999)))
    run = train_here(dataclasses.replace(deep, held_out=0, batch_size=1, arithmetic="exact"), tmp_path / "run")
    assert "no leaner plan" in events(run, "error")[0]["message"]
    assert run.step == 2


def test_a_run_keeps_the_storage_that_it_began_with(settings, tmp_path, monkeypatch):
    automatic = dataclasses.replace(settings, quantization="auto")
    with monkeypatch.context() as small_card:
        small_card.setattr(Planner, "fits", lambda planner, plan: plan.storage == "qint8")
        train_here(dataclasses.replace(automatic, steps=2), tmp_path / "run")
    assert [event["storage"] for event in events(train_here(automatic, tmp_path / "run"), "plan")] == ["qint8", "qint8"]
    assert events(train_here(automatic, tmp_path / "new"), "plan")[0]["storage"] == "none"


def test_a_run_from_a_large_card_goes_on_quantized_where_it_cannot_fit(settings, tmp_path, monkeypatch):
    automatic = dataclasses.replace(settings, quantization="auto")
    train_here(dataclasses.replace(automatic, steps=2), tmp_path / "run")
    with monkeypatch.context() as small_card:
        small_card.setattr(Planner, "fits", lambda planner, plan: plan.storage == "qint8")
        train_here(dataclasses.replace(automatic, steps=4), tmp_path / "run")
    run = train_here(automatic, tmp_path / "run")
    assert [event["storage"] for event in events(run, "plan")] == ["none", "qint8", "qint8"]
    assert sum("so it goes on with qint8" in event["message"] for event in events(run, "note")) == 1


def test_training_refuses_what_cannot_fit_before_it_quantizes(capsys, run_toml, tmp_path):
    assert "does not fit" in refusal(capsys, "train", run_toml(vram=0.001, quantization="qint4"))
    assert not (tmp_path / "cache" / "quantized").exists()
