"""The flat buffers, the weight cache and the last block against their references, and the step's fallbacks."""

import dataclasses
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support.training import assert_same_state, events, train_here
from support.transformers import CPU, TINY, random_model

from trainer_core.events import append_event, new_event
from trainer_core.memory.weight_cache import WeightCache
from trainer_core.model import by_hand
from trainer_core.model.blocks import Hold, Pass, SingleBlock
from trainer_core.model.linear import Linear
from trainer_core.model.lora_buffers import LoRABuffers
from trainer_core.model.positions import places_of
from trainer_core.model.products import exact_product, product_named
from trainer_core.model.transformer import Transformer
from trainer_core.ranks import gradients
from trainer_core.runs import Run
from trainer_core.settings import Settings
from trainer_core.train import fused_block_check, optimizer, probe
from trainer_core.train.crash_history import CUDA_GRAPHS, CrashHistory
from trainer_core.train.optimizer import Optimizer
from trainer_core.weights import frozen


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40)), min_size=1, max_size=5), st.booleans())
@hypothesis_settings(max_examples=20)
def test_flat_optimizer_matches_adamw_on_separate_tensors(shapes, moments_in_ram):
    torch.manual_seed(0)
    settings = Settings(learning_rate=0.01, warmup_steps=0, weight_decay=0.1)
    expected_tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    reference = torch.optim.AdamW(expected_tensors, lr=0.01, weight_decay=0.1)

    def create_optimizer():
        tensors = {str(index): torch.zeros(shape, requires_grad=True) for index, shape in enumerate(shapes)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(optimizer, "CHUNK_SIZE", 100)
            created = Optimizer(tensors, settings)
            created.keep_in_ram(moments_in_ram)
        return created

    state = create_optimizer().state() | {str(index): tensor for index, tensor in enumerate(expected_tensors)}
    for step in (1, 2, 3):
        flat_optimizer = create_optimizer()  # each step resumes from the state of the one before
        flat_optimizer.restore(state)
        for tensor, expected in zip(flat_optimizer.tensors.values(), expected_tensors, strict=True):
            expected.grad = torch.randn_like(expected)
            tensor.backward(expected.grad)
        expected_norm = torch.nn.utils.clip_grad_norm_(expected_tensors, 1.0)
        torch.testing.assert_close(flat_optimizer.clip_gradients(1.0), expected_norm)
        flat_optimizer.step(step)
        reference.step()
        state = flat_optimizer.state()

    for index, expected in enumerate(expected_tensors):
        torch.testing.assert_close(state[str(index)], expected)
        for name, value in reference.state[expected].items():
            torch.testing.assert_close(state[f"{index}.{name}"], value)


@pytest.mark.parametrize("matmul_name", ["bf16", "fp8", "int8"])
def test_cached_weights_give_the_same_matmuls_without_dequantizing(monkeypatch, matmul_name):
    weights = random_model(TINY, "qint4", CPU)
    cached_weight = weights["double_blocks.0.img_attn.qkv"]
    product = product_named(matmul_name, triton=False)

    def run_matmuls(weight):
        torch.manual_seed(0)
        results = []
        for is_backward in (False, True):
            x = torch.randn(5, weight.shape[not is_backward])
            lora_weight = torch.randn(2, weight.shape[is_backward])
            results.append(product(x, weight, torch.randn(5, 2), lora_weight, is_backward))
        return results

    expected = run_matmuls(cached_weight)
    cache = WeightCache(TINY, weights)
    cache.fill(1, getattr(product, "dtype", torch.float32))
    monkeypatch.setattr(frozen, "DECODERS", {})

    torch.testing.assert_close(run_matmuls(cached_weight), expected, rtol=0, atol=0)
    with pytest.raises(KeyError):
        run_matmuls(weights["single_blocks.0.linear1"])
    cache.clear()
    with pytest.raises(KeyError):
        run_matmuls(cached_weight)


@pytest.mark.parametrize("hold", Hold)
def test_last_block_matches_a_slice_of_the_whole_block(hold):
    layers = {name: Linear(weight, None) for name, weight in random_model(TINY, "BF16", CPU).items()}
    block = SingleBlock(layers, "single_blocks.0")
    x = torch.randn(2, 13, TINY.width, requires_grad=True)
    modulation = list(torch.randn(3, 2, 1, TINY.width))
    context = Pass(by_hand.BY_HAND, exact_product, places_of(x[:, :5], None, [(2, 3), (1, 2)]), hold)
    latent_tokens = slice(5, 11)

    actual = block(context, x, modulation, latent_tokens)
    expected = block(context, x, modulation)[:, latent_tokens]

    torch.testing.assert_close(actual, expected)
    input_gradients = [torch.autograd.grad(output.square().mean(), x) for output in (actual, expected)]
    torch.testing.assert_close(*input_gradients)


def test_gradient_buckets_are_sent_during_a_backward_pass_that_writes_gradients_itself(monkeypatch):
    """The fused blocks add to `.grad` and return None to autograd."""
    log = []

    class DirectGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, parameter):
            ctx.parameter = parameter
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            log.append("backward")
            ctx.parameter.grad += 1
            return grad, None

    monkeypatch.setattr(gradients, "PARCEL_BYTES", 1)
    monkeypatch.setattr(dist, "all_reduce", lambda bucket, async_op: log.append(bucket.sum().item()))
    parameters = [torch.zeros(size, requires_grad=True) for size in (2, 3)]
    reducer = gradients.GradientSum(LoRABuffers(parameters), SimpleNamespace(reaching=nullcontext))

    with reducer.sending():
        DirectGradient.apply(DirectGradient.apply(torch.zeros(()), parameters[0]), parameters[1]).backward()

    assert log == ["backward", 3, "backward", 2]


def test_padding_compression_that_gives_nan_is_dropped_after_it_was_selected(settings, tmp_path, monkeypatch):
    def corrupt_compression(event):
        if event["event"] == "probe":
            monkeypatch.setattr(by_hand, "spread_rows", lambda spread, x: torch.bmm(spread, x) * torch.nan)

    run = train_here(dataclasses.replace(settings, steps=2), tmp_path / "run", corrupt_compression)

    assert [bool(event["shortcuts"]) for event in events(run, "probe")] == [True, False]
    assert all(event["loss"] and event["grad_norm"] for event in events(run, "step"))


@pytest.fixture
def inject_fused_blocks(monkeypatch):
    """Selects the fused blocks on the CPU. Their passes run the reference blocks, and then the given function."""
    original_predict = Transformer.predict

    def select_fused_blocks(trainer):
        trainer.regions = by_hand.FUSED
        trainer.take(trainer.shortcuts)
        return ""

    def inject(change_output):
        def predict(model, latents, text, modulation, method, *arguments):
            reference_method = dataclasses.replace(method, compute_weights=None)
            output = original_predict(model, latents, text, modulation, reference_method, *arguments)
            return output if method.compute_weights is None else change_output(output)

        monkeypatch.setattr(probe, "start_triton", select_fused_blocks)
        monkeypatch.setattr(Transformer, "predict", predict)

    return inject


@pytest.mark.parametrize(("fault", "expected_note"), [("wrong", "gradient differs"), ("slow", "times as long")])
def test_fused_blocks_that_fail_their_check_are_dropped(
    settings, tmp_path, monkeypatch, inject_fused_blocks, fault, expected_note
):
    clock = SimpleNamespace(seconds=0)

    def read_clock():
        clock.seconds += 1
        return clock.seconds

    def change_output(output):
        clock.seconds += 1
        return -output if fault == "wrong" else output

    settings = dataclasses.replace(settings, steps=2, arithmetic="exact")
    expected_run = train_here(settings, tmp_path / "expected")
    inject_fused_blocks(change_output)
    monkeypatch.setattr(fused_block_check, "time", SimpleNamespace(perf_counter=read_clock))

    run = train_here(settings, tmp_path / "run")

    assert_same_state(run, expected_run)
    assert "without the fused Triton blocks" in events(run, "note")[-1]["message"]
    assert expected_note in events(run, "note")[-1]["message"]


def test_crash_in_the_fused_blocks_is_not_repeated(settings, tmp_path, inject_fused_blocks):
    settings = dataclasses.replace(settings, steps=1, arithmetic="exact")
    inject_fused_blocks(lambda output: sys.exit(139))
    with pytest.raises(SystemExit):
        train_here(settings, tmp_path / "run")
    append_event(tmp_path / "run" / "events.jsonl", new_event("restart"))

    run = train_here(settings, tmp_path / "run")

    assert run.step == 1
    assert "crashed in the fused Triton blocks" in events(run, "note")[-1]["message"]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([True, "crash"], True),
        ([True, "crash", "start", "kill"], True),
        ([True, False, "crash"], False),
        ([True, "kill", "crash"], False),
        ([True, "start", "crash"], False),
        (["other device", "crash"], False),
    ],
    ids=str,
)
def test_crash_history_blames_graphs_only_while_they_are_active(tmp_path, history, expected):
    run = Run(tmp_path)
    other_events = {
        "crash": new_event("restart"),
        "kill": new_event("restart", killed=True),
        "start": new_event("device"),
        "other device": new_event(CUDA_GRAPHS, active=True, device="RTX 3090"),
    }
    for entry in history:
        if entry in other_events:
            append_event(run.events_path, other_events[entry])
        else:
            CrashHistory(run, "H200").record_activity(CUDA_GRAPHS, entry)

    assert CrashHistory(run, "H200").has_crashed_with(CUDA_GRAPHS) == expected
