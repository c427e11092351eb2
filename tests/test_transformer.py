"""Our transformer against diffusers with peft, and each fast path against its slow twin."""

import dataclasses
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from support.compiler import needs_compiler
from support.oracle import diffusers_model, to_diffusers
from support.training import relative_error
from support.transformers import CPU, DEV, KLEIN, TINY, random_model, random_state
from torch._dynamo.testing import CompileCounterWithBackend

from trainer_core.model.adapters import new_adapters, trained_tensors
from trainer_core.model.by_hand import BY_HAND
from trainer_core.model.folding import join_texts
from trainer_core.model.positions import pad_text
from trainer_core.model.products import product_named
from trainer_core.model.regions import EAGER, compile_regions
from trainer_core.model.transformer import Method, Transformer
from trainer_core.weights.adaptation import Adaptation
from trainer_core.weights.architecture import tensor_key
from trainer_core.weights.frozen import Weight
from trainer_core.weights.random_weights import random_weight

RANK, ALPHA = 4, 6


def adapted(architecture, weights, dtype=torch.float32):
    rng = torch.Generator().manual_seed(1)
    adapters = new_adapters(Adaptation(architecture.block_matrices()), RANK, ALPHA, rng, CPU)
    for adapter in adapters.values():
        adapter.up.data.normal_(std=0.1, generator=rng)
    return Transformer(architecture, weights, adapters, dtype)


def inputs(architecture, batch=2, height=3, width=5, text_rows=512):
    torch.manual_seed(2)
    text = torch.randn(batch, text_rows, architecture.context)
    return torch.randn(batch, 128, height, width), text, torch.linspace(0.2, 0.9, batch), 3.5


def output_and_gradients(model, *arguments, **options):
    return with_gradients(model, model(*arguments, **options))


def with_gradients(model, output):
    tensors = trained_tensors(model.adapters)
    gradients = torch.autograd.grad(output.float().square().mean(), list(tensors.values()))
    return {"output": output.detach().float(), **dict(zip(tensors, gradients, strict=True))}


def computed(model, words, stand_ins=0, height=3, **method):
    """The output and gradients for captions of these lengths."""
    latents, text, t, guidance = inputs(model.architecture, len(words), height)
    text, fold = join_texts([rows[:count] for rows, count in zip(text, words, strict=True)], stand_ins)
    output = model.predict(latents, text, model.modulation(t, guidance), Method(**method), fold)
    return with_gradients(model, output)


def assert_agree(results, expected, tolerance):
    errors = {key: relative_error(results[key], expected[key]) for key in expected}
    assert max(errors.values()) < tolerance, errors


def diffusers_twin(model, state):
    """The oracle, and for each of our adapters its peft layers: three where diffusers splits q, k and v."""
    twin = diffusers_model(model.architecture, state)
    ups = {layer: to_diffusers({f"{layer}.weight": adapter.up.data}) for layer, adapter in model.adapters.items()}
    targets = [key.removesuffix(".weight") for parts in ups.values() for key in parts]
    twin.add_adapter(LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets))
    layers = {}
    for layer, parts in ups.items():
        layers[layer] = [twin.get_submodule(key.removesuffix(".weight")) for key in parts]
        for module, up in zip(layers[layer], parts.values(), strict=True):
            module.lora_A.default.weight.data.copy_(model.adapters[layer].down)
            module.lora_B.default.weight.data.copy_(up)
    return twin, layers


@pytest.mark.parametrize(("architecture", "references"), [(DEV, 0), (KLEIN, 0), (KLEIN, 2)])
def test_output_and_gradients_agree_with_diffusers(architecture, references):
    architecture = dataclasses.replace(architecture, doubles=2)
    state = random_state(architecture)
    model = adapted(architecture, {layer: Weight.plain(state[tensor_key(layer)]) for layer in architecture.layers()})
    latents, text, t, guidance = inputs(architecture)
    if architecture.guidance:
        text = pad_text(text[:, :40])
    pictures = [latents, *torch.randn(references, 2, 128, 2, 3)]

    twin, layers = diffusers_twin(model, state)
    ids = [[10 * k, y, x, 0] for k, p in enumerate(pictures) for y in range(p.shape[2]) for x in range(p.shape[3])]
    output = twin(
        hidden_states=torch.cat([picture.flatten(2).mT for picture in pictures], 1),
        encoder_hidden_states=text,
        timestep=t,
        img_ids=torch.tensor(ids),
        txt_ids=torch.tensor([[0, 0, 0, i] for i in range(512)]),
        guidance=torch.full((2,), guidance) if architecture.guidance else None,
    ).sample[:, :15]
    output.square().mean().backward()
    expected = {"output": output.mT.reshape(latents.shape)}
    for layer, parts in layers.items():
        expected[f"diffusion_model.{layer}.lora_A.weight"] = sum(part.lora_A.default.weight.grad for part in parts)
        expected[f"diffusion_model.{layer}.lora_B.weight"] = torch.cat([p.lora_B.default.weight.grad for p in parts])

    assert_agree(output_and_gradients(model, latents, text, t, guidance, pictures[1:]), expected, 1e-4)


@pytest.mark.parametrize("format", ["qint4", "qint8", "Q4_K"])
def test_packed_weights_train_like_their_unpacked_values(format):
    packed = random_model(KLEIN, format, CPU)
    plain = {layer: Weight.plain(weight.unpack(torch.float32)) for layer, weight in packed.items()}
    expected = output_and_gradients(adapted(KLEIN, plain), *inputs(KLEIN), recompute=False)
    assert_agree(output_and_gradients(adapted(KLEIN, packed), *inputs(KLEIN)), expected, 1e-6)


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    architecture = dataclasses.replace(TINY, width=256, singles=2)
    return adapted(architecture, random_model(architecture, "qint4", CPU))


@pytest.mark.parametrize(("regions", "stand_ins"), [(EAGER, 0), (BY_HAND, 16)])
def test_bf16_stays_close_to_float32(small, regions, stand_ins):
    in_bf16 = adapted(small.architecture, small.weights, torch.bfloat16)
    assert_agree(computed(in_bf16, (9, 30), stand_ins, regions=regions), computed(small, (9, 30), stand_ins), 0.05)


@pytest.mark.parametrize(
    ("stand_ins", "method"),
    [(0, {"unpack_once": True}), (16, {"recompute": False}), (16, {"held": 1}), (16, {"held": 3})],
)
def test_the_hand_written_backward_pass_agrees_with_autograd(small, stand_ins, method):
    expected = computed(small, (9, 30), stand_ins)
    assert_agree(computed(small, (9, 30), stand_ins, regions=BY_HAND, **method), expected, 2e-5)


@pytest.mark.parametrize(
    ("method", "first", "of_doubles"),
    [({}, 3, 3), ({"unpack_once": True}, 2, 3), ({"held": 2}, 2, 3), ({"held": 3}, 2, 2)],
)
def test_weights_are_unpacked_no_more_often_than_the_method_needs(small, monkeypatch, method, first, of_doubles):
    unpack, counts = Weight.unpack, Counter()
    monkeypatch.setattr(Weight, "unpack", lambda weight, dtype: counts.update([id(weight)]) or unpack(weight, dtype))
    computed(small, (9,), 16, **method)
    for layer in small.architecture.block_matrices():
        expected = 2 if layer.endswith(("linear2", "mlp.2")) else first if layer.endswith("linear1") else of_doubles
        assert counts[id(small.weights[layer])] == expected, layer


@given(st.lists(st.integers(1, 512), min_size=1, max_size=3), st.sampled_from([1, 16, 64]))
@settings(max_examples=60)
def test_a_fold_keeps_every_word_in_place_and_gives_each_stand_in_its_own_stretch(words, stand_ins):
    texts = [1 + torch.arange(count)[:, None] for count in words]
    joined, fold = join_texts(texts, stand_ins)
    assert joined.shape[1] < max(words) + stand_ins + 16
    for index, text in enumerate(texts):
        owners, positions = (fold.owners[index], fold.positions[index]) if fold else (torch.arange(512),) * 2
        assert joined[index, owners].equal(pad_text(text))
        assert owners[positions[owners]].equal(owners)
        assert len(owners.unique()) == min(512, len(text) + stand_ins)


def test_a_folded_caption_does_not_depend_on_the_others_in_its_batch(small):
    beside_short, beside_long = (computed(small, (9, other), 16)["output"][0] for other in (9, 505))
    assert relative_error(beside_long, beside_short) < 1e-5


def test_folding_comes_closer_with_more_stand_ins_and_is_exact_with_all(small):
    exact = computed(small, (9, 30))
    errors = [max(relative_error(v, exact[k]) for k, v in computed(small, (9, 30), n).items()) for n in (4, 128, 502)]
    assert errors[0] > errors[1] > 10 * errors[2]
    assert errors[2] < 1e-3


@pytest.mark.parametrize(("name", "tolerance"), [("fp8", 0.045), ("int8", 0.015)])
@pytest.mark.parametrize("backward", [False, True])
def test_8_bit_products_are_close_whatever_size_a_token_or_a_row_has(name, tolerance, backward):
    torch.manual_seed(0)
    matrix = random_weight("Q4_K", (512, 256), CPU).unpack(torch.float32) * torch.logspace(-2, 1, 512)[:, None]
    x = torch.randn(9, matrix.shape[not backward]) * torch.logspace(-9, 4, 9)[:, None]
    low, tail = x[:, :4].contiguous(), torch.randn(4, matrix.shape[backward])
    ours = product_named(name, triton=False)(x, Weight.plain(matrix), low, tail, backward)
    expected = x @ (matrix if backward else matrix.T) + low @ tail
    assert max(map(relative_error, ours, expected)) < tolerance * (2 if backward else 1)


@pytest.mark.parametrize(("name", "tolerance"), [("fp8", 0.3), ("int8", 0.06)])
def test_8_bit_products_give_every_layer_a_close_gradient(small, name, tolerance):
    ours = computed(small, (9, 30), 16, product=product_named(name, triton=False), regions=BY_HAND)
    assert_agree(ours, computed(small, (9, 30), 16), tolerance)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@needs_compiler
@pytest.mark.parametrize(
    ("mixed_shapes", "stand_ins"), [pytest.param(False, 0, marks=pytest.mark.thorough), (True, 16)]
)
def test_compiled_regions_agree_with_eager(fresh_compiler, small, mixed_shapes, stand_ins):
    regions = compile_regions(mixed_shapes)
    for words, height in [((9, 30), 3), ((70, 5), 4)][: 1 + mixed_shapes]:
        compiled = computed(small, words, stand_ins, height, regions=regions, held=1, unpack_once=True)
        assert_agree(compiled, computed(small, words, stand_ins, height), 1e-4)


@pytest.mark.parametrize("stand_ins", [0, 16])
def test_mixed_buckets_captions_and_blocks_share_their_graphs(fresh_compiler, small, stand_ins):
    compiler = CompileCounterWithBackend("aot_eager")
    regions = compile_regions(mixed_shapes=True, backend=compiler)
    for words in [(9, 30), (9,)]:
        computed(small, words, stand_ins, regions=regions)
    assert compiler.frame_count == 2 * len(regions[:-1])
    for words, height in [((3, 4), 4), ((200, 9, 90), 2), ((112,), 26), ((48, 48), 13)]:
        computed(small, words, stand_ins, height, regions=regions, held=1)
    assert compiler.frame_count == 2 * len(regions[:-1])
