"""Turns a SentencePiece model into a `tokenizer.json` that gives the same ids and the same text.

`transformers` converts only the models of the families that it knows, each with that family's own assumptions. Two
differences remain. A unigram model's ties between two divisions fall by rounding, which is not the same in the two
libraries. And a large table of rules may normalise a heap of combining marks otherwise.
"""

import graphlib
import logging
from collections.abc import Iterable
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from selftaught.errors import UserError
from selftaught.language.tokenizer import SENTENCEPIECE_FILE, JsonTokenizer, Tokenizer
from selftaught.language.word_cuts import SPACE, without_normalising

_KINDS = ModelProto.SentencePiece
_FEW_RULES = 100
_APART = "\U000e0fff"  # unassigned, and never part of a grapheme
_STAND_INS = 0x10F000  # for private use

log = logging.getLogger(__name__)


def as_tokenizer_json(tokenizer: Tokenizer) -> Tokenizer:
    proto = ModelProto.FromString(tokenizer.files[SENTENCEPIECE_FILE])
    converted = tokenizers.Tokenizer(_model(proto))
    converted.normalizer = normalizers.Sequence([*_character_steps(proto), *_space_steps(proto)])
    converted.pre_tokenizer = pre_tokenizers.Sequence(_splits(proto))
    converted.decoder = decoders.Sequence(_decoding_steps(proto))
    converted.add_special_tokens(_pieces(proto, _KINDS.CONTROL))
    return JsonTokenizer.around(converted, None if tokenizer.end_id is None else tokenizer.pieces[tokenizer.end_id])


def _pieces(proto: Any, *kinds: int) -> list[str]:
    return [each.piece for each in proto.pieces if each.type in kinds]


def _literal(text: str) -> str:
    """Python's own escapes are not all Oniguruma's."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):X}}}" for each in text)


def _longest_of(texts: Iterable[str]) -> str:
    return "|".join(map(_literal, sorted(texts, key=len, reverse=True)))


def _model(proto: Any) -> models.Model:
    trainer, ids = proto.trainer_spec, {each.piece: index for index, each in enumerate(proto.pieces)}
    (unknown,) = _pieces(proto, _KINDS.UNKNOWN)
    normal = [each for each in proto.pieces if each.type == _KINDS.NORMAL]
    if trainer.model_type == TrainerSpec.UNIGRAM:
        lowest = min((each.score for each in normal), default=0.0)
        scores = {each.piece: each.score for each in normal}
        scores |= {symbol: 0.1 * (len(symbol.encode()) - 1) for symbol in _pieces(proto, _KINDS.USER_DEFINED)}
        return models.Unigram(
            [(piece, scores.get(piece, lowest)) for piece in ids], ids[unknown], trainer.byte_fallback
        )
    if trainer.model_type == TrainerSpec.WORD:
        raise UserError("A word-level SentencePiece model cannot be exported; use a BPE or unigram one.")
    # SentencePiece joins whichever neighbours make the best-scored piece, however that piece is divided.
    ranked = [each.piece for each in sorted(normal, key=lambda each: -each.score)]
    halves, parts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))), set(ranked)
    merges = [(left, right) for left, right in halves if left in parts and right in parts]
    # With `ignore_merges`, a user's symbol that `_splits` has cut out is looked up whole.
    whole = bool(_pieces(proto, _KINDS.USER_DEFINED))
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback, ignore_merges=whole
    )


def _splits(proto: Any) -> list[pre_tokenizers.Split]:
    """Cut out users' symbols, and cut apart text that spells a token which SentencePiece would not make of it."""
    symbols, steps = _pieces(proto, _KINDS.USER_DEFINED), []
    spellings = _pieces(proto, _KINDS.CONTROL, _KINDS.UNKNOWN, _KINDS.BYTE, _KINDS.UNUSED)
    start = end = ""
    if proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        if not symbols:
            return []
        steps.append(pre_tokenizers.Split(Regex(_longest_of(symbols)), "isolated"))
        spellings, start, end = spellings + _pieces(proto, _KINDS.NORMAL), r"\A", r"\z"
    divided = without_normalising(proto).encode(spellings, out_type=str, num_threads=1)
    cuts = []
    for spelling, parts in zip(spellings, divided, strict=True):
        if len(parts) > 1:
            head = parts[0] if spelling.startswith(parts[0]) and parts[0] != spelling else spelling[0]
            cuts.append(f"{_literal(head)}(?={_literal(spelling[len(head) :])}{end})")
    if cuts:
        steps.append(pre_tokenizers.Split(Regex(f"{start}(?:{'|'.join(cuts)})"), "merged_with_previous"))
    return steps


def _rules(spec: Any) -> dict[str, str]:
    if not spec.precompiled_charsmap:
        return {}
    return dict(sentencepiece.SentencePieceNormalizer(normalizer_spec=spec).Decompile())


def _in_turn(rules: dict[str, str]) -> list[tuple[str, str]] | None:
    """The rules in an order in which none rewrites what another has written, if they are few and there is one."""
    if len(rules) > _FEW_RULES:
        return None
    after = {old: [key for key in rules if key != old and (old in key or {*key} & {*rules[old]})] for old in rules}
    try:
        return [(old, rules[old]) for old in graphlib.TopologicalSorter(after).static_order()]
    except graphlib.CycleError:
        return None


def _character_steps(proto: Any) -> list[normalizers.Normalizer]:
    spec = proto.normalizer_spec
    rules = _rules(spec)
    steps: list[normalizers.Normalizer]
    if (few := _in_turn(rules)) is not None:
        steps = [normalizers.Replace(old, new) for old, new in few]
    else:
        # The table is applied to a whole grapheme by its first rule, which loses the rest. So it is given one
        # character at a time, and the rules for several, which compose them, are left to NFC.
        steps = [normalizers.Replace(Regex(r"[\s\S]\K(?=[\s\S])"), _APART)]
        steps += [normalizers.Precompiled(spec.precompiled_charsmap)]
        if "nfkc" in spec.name:
            joining = {character for old in rules for character in old[1:]}
            joining |= {rules.get(character, character)[:1] for character in joining}
            steps += [normalizers.Replace(Regex(f"{_APART}(?=[{_literal(''.join(sorted(joining)))}])"), "")]
            steps += [normalizers.NFC()]
        steps += [normalizers.Replace(_APART, "")]
    # The rules pass over users' symbols.
    changed = {old for old in rules if len(old) == 1}
    symbols = sorted((each for each in _pieces(proto, _KINDS.USER_DEFINED) if changed & {*each}), key=len, reverse=True)
    hidden = [(symbol, chr(code)) for code, symbol in enumerate(symbols, _STAND_INS)]
    return [
        *(normalizers.Replace(symbol, stand_in) for symbol, stand_in in hidden),
        *steps,
        *(normalizers.Replace(stand_in, symbol) for symbol, stand_in in hidden),
    ]


def _space_steps(proto: Any) -> list[normalizers.Normalizer]:
    spec = proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    space = SPACE if spec.escape_whitespaces else " "
    if spec.remove_extra_whitespaces:
        # Of a run of spaces the first is kept, or the longest of the user's symbols that fits there.
        first = _longest_of([" ", *(each for each in _pieces(proto, _KINDS.USER_DEFINED) if not each.strip(" "))])
        steps += [normalizers.Replace(Regex(rf"\A +|[ {space}]+\z|(?<! )(?>{first})\K +"), "")]
    if spec.add_dummy_prefix and proto.trainer_spec.treat_whitespace_as_suffix:
        steps += [normalizers.Replace(Regex(r"[\s\S]\K\z"), " ")]
    elif spec.add_dummy_prefix:
        steps += [normalizers.Prepend(" ")]
    return [*steps, normalizers.Replace(" ", space)]


def _decoding_steps(proto: Any) -> list[decoders.Decoder]:
    spec, (unknown,) = proto.normalizer_spec, _pieces(proto, _KINDS.UNKNOWN)
    surface, strips = proto.trainer_spec.unk_surface, spec.remove_extra_whitespaces or spec.add_dummy_prefix
    steps: list[decoders.Decoder] = [
        decoders.Replace(Regex(rf"\A{_literal(unknown)}\z"), _APART if strips else surface)
    ]
    steps += [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips:  # but not the space that the unknown token is written with
        opening = Regex(r"\A +" if spec.remove_extra_whitespaces else r"\A ")
        steps += [decoders.Replace(opening, ""), decoders.Replace(_APART, surface)]
    if (restoring := _in_turn(_rules(proto.denormalizer_spec))) is None:
        log.warning("tokenizer.json cannot hold this model's denormalisation rules, so text is decoded without them.")
    return [*steps, *(decoders.Replace(old, new) for old, new in restoring or ())]
