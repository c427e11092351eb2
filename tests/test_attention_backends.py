"""No attention backend is used before it has matched the math backend."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.training import assert_same_state, events, train_here
from support.transformers import CPU, TINY, random_model

from trainer_core.doctor.checks import check_attention
from trainer_core.memory.estimate import Workload
from trainer_core.model.by_hand import BY_HAND
from trainer_core.model.folding import join_texts
from trainer_core.model.regions import EAGER
from trainer_core.model.transformer import Method, Transformer
from trainer_core.train import attention_check
from trainer_core.train.attention_check import AttentionLayout, get_attention_layouts, verify_attention_backends
from trainer_core.weights.architecture import FAMILIES

LAYOUTS = AttentionLayout(2, 2, 24, 40), AttentionLayout(2, 2, 40, 40, value_stride=9)


def raise_launch_error(output, value):
    raise RuntimeError("HIP error: invalid argument")


def corrupt_last_head(output, value):
    return torch.cat([output[:, :-1], -output[:, -1:]], 1)


FAULTS = {
    "zeros": lambda output, value: 0 * output,
    "NaN": lambda output, value: output * torch.nan,
    "one head": corrupt_last_head,
    "gradient only": lambda output, value: 2 * output - output.detach(),
    "strided value only": lambda output, value: output if value.transpose(1, 2).is_contiguous() else -output,
    "error": raise_launch_error,
}


@pytest.fixture
def inject_flash_fault(monkeypatch):
    original_attention = F.scaled_dot_product_attention

    def inject(fault):
        def attend(query, key, value):
            output = original_attention(query, key, value)
            return fault(output, value) if torch.backends.cuda.flash_sdp_enabled() else output

        attention_check.check_backend.cache_clear()
        monkeypatch.setattr(F, "scaled_dot_product_attention", attend)

    yield inject
    attention_check.check_backend.cache_clear()
    torch.backends.cuda.enable_flash_sdp(True)


def test_correct_backend_stays_enabled():
    assert verify_attention_backends(CPU, LAYOUTS) == (["flash attention"], [])
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("fault_name", FAULTS)
def test_faulty_backend_is_disabled(inject_flash_fault, fault_name):
    inject_flash_fault(FAULTS[fault_name])

    report = verify_attention_backends(CPU, LAYOUTS)

    assert report == ([], [] if fault_name == "error" else ["flash attention"])
    assert not torch.backends.cuda.flash_sdp_enabled()


def test_crashed_backend_is_disabled_without_another_trial(inject_flash_fault):
    tried_backends = []

    report = verify_attention_backends(CPU, LAYOUTS, {"flash attention"}, tried_backends.append)

    assert report.enabled == []
    assert tried_backends == ["cuDNN attention", "efficient attention"]
    assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("fault_name", ["zeros", "error"])
def test_run_with_faulty_backend_trains_the_correct_lora(settings, tmp_path, inject_flash_fault, fault_name):
    settings = dataclasses.replace(settings, steps=2, arithmetic="exact", held_out=0)
    expected_run = train_here(settings, tmp_path / "expected")
    inject_flash_fault(FAULTS[fault_name])

    run = train_here(settings, tmp_path / "run")

    assert_same_state(run, expected_run, rtol=1e-2, atol=1e-4)
    was_reported = any("Disabled flash attention" in event["message"] for event in events(run, "note"))
    assert was_reported == (fault_name == "zeros")


def test_doctor_names_a_backend_with_wrong_results(inject_flash_fault):
    inject_flash_fault(FAULTS["zeros"])
    assert "flash attention gives wrong results" in str(check_attention(CPU))


def test_layouts_are_those_of_the_run():
    workload = Workload(FAMILIES["dev"].architecture, 16, 2, 784, captions=(40, 96))
    assert set(get_attention_layouts(workload, {760, 784})) == {
        (2, 48, 760 + 128, 760 + 512, 1),
        (2, 48, 784 + 128, 784 + 512, 1),
        (2, 48, 784 + 512, 784 + 512, 1),
        (2, 48, 784 + 512, 784 + 512, 9),
    }


@pytest.mark.parametrize("regions", [EAGER, BY_HAND], ids=lambda regions: regions.name)
@pytest.mark.parametrize("padding_token_count", [0, 32])
def test_attention_receives_gradients_of_one_layout(monkeypatch, regions, padding_token_count):
    """torch reuses cuDNN's backward graph for any gradient, so a second layout gives wrong results."""
    original_attention = F.scaled_dot_product_attention
    gradient_strides = []

    def attend(*inputs):
        output = original_attention(*inputs)
        output.register_hook(lambda gradient: gradient_strides.append(gradient.stride()))
        return output

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    architecture = dataclasses.replace(TINY, width=256, singles=2)
    model = Transformer(architecture, random_model(architecture, "BF16", CPU), {}, torch.float32)
    text, fold = join_texts(torch.randn(2, 9, architecture.context), padding_token_count)
    modulation = model.modulation(torch.rand(2), 1.0)

    output = model.predict(torch.randn(2, 128, 2, 2), text, modulation, Method(regions, recompute=False), fold)
    output.sum().backward()

    assert len(gradient_strides) == len(architecture.blocks())
    assert len(set(gradient_strides)) == 1
