"""The options of `Decoder`."""

from pathlib import Path

import pytest
import torch
import transformers

from selftaught import UserError
from selftaught.language import Decoder
from selftaught.language.networks import decoder
from selftaught.language.tokenizer_training import train_characters

pytestmark = pytest.mark.quick
TOKENIZER = train_characters([], 300)
OPTIONS = {"tie_embeddings": False, "rotary_base": 100, "attention_bias": True}


@pytest.mark.parametrize("options", [{}, *({name: value} for name, value in OPTIONS.items()), OPTIONS], ids=str)
def test_qwen3_computes_what_the_network_does(options):
    torch.manual_seed(0)
    network = Decoder(width=32, layers=2, heads=4, kv_heads=2, **options).build(TOKENIZER, 24).eval()
    for weight in network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    network.export(Path("exported"), TOKENIZER)
    tokens, cache = torch.randint(TOKENIZER.vocab_size, (2, 24)), network.new_cache()
    expected = transformers.AutoModelForCausalLM.from_pretrained("exported")(tokens).logits
    torch.testing.assert_close(network(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    in_parts = [network(part, cache).logits for part in tokens.split([20, 1, 3], dim=1)]
    torch.testing.assert_close(torch.cat(in_parts, dim=1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_with_biases_the_nth_head_starts_by_looking_n_tokens_back(monkeypatch, kv_heads):
    seen, attend = [], decoder.attend
    monkeypatch.setattr(decoder, "attend", lambda *given: seen.append(given) or attend(*given))
    torch.manual_seed(0)
    network = Decoder(width=64, layers=1, heads=4, kv_heads=kv_heads, **OPTIONS).build(TOKENIZER, 16)
    network(torch.randint(TOKENIZER.vocab_size, (64, 16)))
    ((queries, keys, *_),) = seen
    assert (queries @ keys.mT).mean(0)[:, 15].argmax(-1).tolist() == [14, 13, 12, 11]


@pytest.mark.parametrize("base", [0, 0.5, float("nan")])
def test_a_rotary_base_below_one_is_refused(base):
    with pytest.raises(UserError, match="rotary_base is"):
        Decoder(rotary_base=base)
