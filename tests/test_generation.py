"""Sampling and scoring, against each model's own plain forward pass."""

import pytest
import torch
from tiny_models import untrained
from transformers import AutoModelForCausalLM

from selftaught.reasoning import Batched, Lora, Request
from selftaught.reasoning.policy.model import Policy

pytestmark = pytest.mark.quick
WIDE = {"initializer_range": 0.3}  # so that positions and neighbours matter
# Rotary and absolute positions, a sliding window, ALiBi, and no attention at all.
MODELS = {"Llama": {}, "GPT2": {}, "Mistral": {"sliding_window": 4}, "Bloom": {}, "Mamba": {}}
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 20], [30]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: str(untrained(tmp_path_factory.mktemp(name), name, **WIDE, **own)) for name, own in MODELS.items()}


def generate(policy, temperature=0.7, samples=5, prompts=32, stop=(), tokens=30):
    requests = [Request(each, samples, tokens - 9 * n, temperature, stop, n) for n, each in enumerate(PROMPTS)]
    return Batched(prompts).generate(policy, requests, lambda share: None)


def sequences(done):
    return [(prompt, [each.tokens for each in own]) for prompt, own in zip(PROMPTS, done, strict=True)]


def plain(model, groups, temperature):
    rows = []
    for prompt, answers in groups:
        for answer in answers:
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            rows.append((logits / temperature).log_softmax(-1)[range(len(answer)), answer])
    return torch.cat(rows)


@pytest.mark.parametrize(("name", "share"), [*((name, True) for name in MODELS), ("GPT2", False), ("Llama", False)])
def test_before_the_first_update_every_ratio_is_one(folders, name, share):
    policy, model = Policy(folders[name], share_prefixes=share), AutoModelForCausalLM.from_pretrained(folders[name])
    assert policy.shares_prefixes == (share and name in ("Llama", "GPT2"))
    groups = sequences(done := generate(policy))
    sampled = torch.tensor([value for own in done for each in own for value in each.log_probs])
    scored, expected = policy(groups, 0.7).log_probs, plain(model, groups, 0.7)
    torch.testing.assert_close(sampled, expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(scored, expected, atol=2e-3, rtol=0)
    for total in (scored, expected):
        total.mean().backward()
    for ours, theirs in zip(policy.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)


def test_greedy_decoding_is_transformers_own(folders):
    model = AutoModelForCausalLM.from_pretrained(folders["GPT2"])
    for prompt, [answer] in sequences(generate(Policy(folders["GPT2"]), temperature=0, samples=1)):
        assert model.generate(torch.tensor([prompt]), max_new_tokens=len(answer))[0].tolist() == prompt + answer


def test_samples_follow_the_tempered_distribution(folders):
    policy = Policy(folders["Llama"])
    [done] = Batched().generate(policy, [Request([5, 6], 20_000, 1, 0.5, (), 0)], lambda share: None)
    expected = (policy.model(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).softmax(-1)
    found = torch.tensor([each.tokens[0] for each in done]).bincount(minlength=len(expected)) / len(done)
    assert (found - expected).abs().max() < 0.012


def test_the_batch_does_not_change_what_is_sampled(folders):
    policy = Policy(folders["Llama"])
    assert sequences(generate(policy, prompts=1)) == sequences(generate(policy))


def test_a_shared_prompt_is_computed_once_and_finished_rows_are_dropped(folders):
    policy, counts = Policy(folders["Llama"]), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    done = generate(policy, temperature=1.5, stop=("e",))
    answers = [each for own in done for each in own]
    assert all(each.cut_short != ("e" in policy.decode(each.tokens) or each.tokens[-1] == 0) for each in answers)
    assert len({len(each.tokens) for each in answers}) > 3
    rows = [prompt + answer for prompt, own in sequences(done) for answer in own]
    distinct = len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    assert (counts[0], sum(counts)) == (9, distinct)
    policy(sequences(done), 1.0)
    assert counts[-1] == distinct


@pytest.mark.parametrize(("name", "lora"), [("GPT2", None), ("Llama", Lora(2)), ("Mistral", None)])
def test_gradient_checkpointing_recomputes_and_changes_nothing(folders, name, lora):
    gradients, calls = [], []
    for recompute in (False, True):
        torch.manual_seed(0)
        policy = Policy(folders[name], lora=lora, gradient_checkpointing=recompute)
        norm = next(module for key, module in policy.named_modules() if key.endswith(("0.ln_1", "0.input_layernorm")))
        norm.register_forward_pre_hook(lambda *_, recompute=recompute: calls.append(recompute))
        policy([([5, 6], [[7, 8], [7, 9, 3]])], 1.0).log_probs.sum().backward()
        gradients.append([each.grad for each in policy.parameters() if each.requires_grad])
    torch.testing.assert_close(*gradients)
    assert calls == [False, True, True]


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_saving_merges_the_adapters(folders, tmp_path, name):
    policy, groups = Policy(folders[name], lora=Lora(2), critic=True), [([5, 6], [[7, 8, 9]])]
    before = policy(groups, 1.0).log_probs
    for key, weight in policy.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.02)
    policy.save(tmp_path)
    after = policy(groups, 1.0).log_probs
    assert not torch.allclose(before, after, atol=0.01)
    torch.testing.assert_close(
        plain(AutoModelForCausalLM.from_pretrained(tmp_path), groups, 1), after, atol=1e-3, rtol=0
    )
    with policy.without_adapters():
        torch.testing.assert_close(policy(groups, 1.0).log_probs, before)


@pytest.mark.parametrize(("chat", "text"), [(True, "<user>Hi\n<assistant>def"), (False, "User: Hi\n\nAssistant:\ndef")])
def test_with_and_without_a_chat_template(tmp_path, chat, text):
    policy = Policy(str(untrained(tmp_path, chat=chat)))
    assert policy.decode(policy.encode("Hi", "def")) == text
