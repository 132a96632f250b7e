"""Sampling and scoring, against each model's own plain forward pass."""

import copy
from datetime import date
from itertools import product
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tiny_models import untrained
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from selftaught import UserError
from selftaught.reasoning import Batched, Lora, Request
from selftaught.reasoning.policy import adapters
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


MOE = {"intermediate_size": 32, "num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.1}
LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
EXPERTS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "DeepseekV3": {"n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1, **LATENT}
    | {"first_k_dense_replace": 1},
    "Llama4Text": {"num_local_experts": 4, "intermediate_size_mlp": 32, "head_dim": 12},
}


def trained(folder, lora):
    policy = Policy(str(folder), lora=lora)
    optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], 0.01)
    policy([(PROMPTS[0], [[3, 4, 5]])], 1.0).log_probs.sum().backward()
    optimizer.step()
    return policy


@pytest.mark.parametrize(
    ("name", "targets"), [*((name, None) for name in EXPERTS), ("Mixtral", ["w2", "embed_tokens", "lm_head"])]
)
def test_a_mixture_of_experts_exports_merged_and_as_an_adapter(name, targets):
    folder = untrained(Path("base"), name, **MOE, **EXPERTS[name], tie_word_embeddings=bool(targets))
    policy, tokens = trained(folder, Lora(2, targets=targets)), torch.tensor([PROMPTS[0]])
    expected, weights = policy.model(tokens).logits, copy.deepcopy(policy.state_dict())
    for weight in policy.parameters():  # as where they are split among ranks
        weight.data.fill_(torch.nan)
    policy.save(Path("merged"), weights)
    policy.save_adapter(Path("adapter"), weights)
    adapters.require_loadable(Path("adapter"), policy.base.skeleton())
    base, merged = (AutoModelForCausalLM.from_pretrained(each) for each in (folder, "merged"))
    assert not torch.allclose(base(tokens).logits, expected, atol=0.05)
    assert not merged.config.tie_word_embeddings
    for model in (merged, PeftModel.from_pretrained(base, "adapter")):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_that_peft_would_load_in_part_is_refused(folders):
    Policy(folders["Llama"], lora=Lora(2)).save_adapter(Path("adapter"))
    with torch.device("meta"):
        shorter = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folders["Llama"], num_hidden_layers=1))
    with pytest.raises(UserError, match="would not load all"):
        adapters.require_loadable(Path("adapter"), shorter)


@pytest.mark.parametrize(
    ("name", "settings", "targets", "message"),
    [
        ("Llama4Text", MOE | EXPERTS["Llama4Text"], ["router"], "cannot score a sequence.*from .*q_proj"),
        ("Mamba", {}, ["dt_proj"], "nothing would learn"),
        ("Llama", {}, ["input_layernorm"], "Cannot add LoRA adapters"),
        ("Bert", {"intermediate_size": 32, **WIDE}, None, "Use a causal model"),
    ],
)
def test_what_cannot_train_is_refused_at_once(name, settings, targets, message):
    with pytest.raises(UserError, match=message):
        Policy(str(untrained(Path("base"), name, **settings)), lora=Lora(2, targets=targets))


def test_adapters_that_would_not_merge_are_refused_and_a_target_that_matches_nothing_is_named(
    folders, monkeypatch, caplog
):
    Policy(folders["Llama"], lora=Lora(2, targets=["q_proj", "query"]))
    assert "no layer named query" in caplog.text
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)) + self.up_proj.weight[0])
    with pytest.raises(UserError, match="could not be exported"):
        Policy(folders["Llama"], lora=Lora(2))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "rope_theta": 1e4}
SMALL = {"intermediate_size": 32, "pad_token_id": 1, **WIDE}
SCALED = {
    "Phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 5, "max_position_embeddings": 64},
    "Llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 5},
    "Llama4Text": MOE | EXPERTS["Llama4Text"] | {"no_rope_layers": [1, 0], "attention_chunk_size": 4},
}
SCALED["Llama4Text"] |= {"floor_scale": 21, "attn_scale": 1.0}  # later than the trials look


@pytest.mark.parametrize(("name", "share"), [*product(("Phi3", "Llama"), (True, False)), ("Llama4Text", True)])
def test_under_position_scaling_each_token_is_predicted_as_from_its_prefix_alone(name, share):
    folder = str(untrained(Path("base"), name, **SMALL | SCALED[name]))
    policy, model = Policy(folder, share_prefixes=share), AutoModelForCausalLM.from_pretrained(folder)
    assert policy.shares_prefixes == (share and name != "Llama4Text")
    requests = [Request(each, 2, 20 if name == "Llama4Text" else 7, 1.0, (), 0) for each in PROMPTS]
    groups = sequences(done := Batched().generate(policy, requests, lambda share: None))

    def alone(tokens):
        model(torch.tensor([[1]]))  # dynamic scaling forgets its longest sequence
        return model(torch.tensor([tokens[:-1]])).logits[0, -1].log_softmax(-1)[tokens[-1]]

    rows = [prompt + each[: n + 1] for prompt, answers in groups for each in answers for n in range(len(each))]
    expected, scored = torch.stack([alone(row) for row in rows]), policy(groups, 1.0).log_probs
    sampled = torch.tensor([value for own in done for each in own for value in each.log_probs])
    for found in (sampled, scored):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    for total in (scored, expected):
        total.mean().backward()
    torch.testing.assert_close(policy.model.lm_head.weight.grad, model.lm_head.weight.grad, atol=1e-4, rtol=0)


def test_earlier_messages_come_first_and_a_templates_refusal_is_one_message(folders):
    policy, earlier = Policy(folders["Llama"]), [{"role": "system", "content": "Be brief."}]
    assert policy.decode(policy.encode("Hi", "def", earlier)) == "<system>Be brief.\n<user>Hi\n<assistant>def"
    policy.tokenizer.chat_template = "{{ raise_exception('System role not supported') }}"
    with pytest.raises(UserError, match=r"refuses these messages \(system, user\): System role not supported"):
        policy.encode("Hi", "def", earlier)
    policy.tokenizer.chat_template = None
    assert policy.decode(policy.encode("Hi", "", earlier)) == "System: Be brief.\n\nUser: Hi\n\nAssistant:\n"
    policy.tokenizer.chat_template = "{{ strftime_now('%-d %B %Y, %H:%M, 1%%d') }}"
    policy.day = date(2030, 2, 3)
    assert policy.decode(policy.encode("Hi", "")) == "3 February 2030, 00:00, 1%d"
