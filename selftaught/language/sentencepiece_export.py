"""Turns a SentencePiece model into a `tokenizer.json` that gives the same ids.

`transformers` converts only the models of the families that it knows, each with that family's own assumptions.
"""

import re

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from selftaught.errors import UserError
from selftaught.language.tokenizer import SENTENCEPIECE_FILE, JsonTokenizer, Tokenizer

_SPACE = "▁"


def as_tokenizer_json(tokenizer: Tokenizer) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    proto = ModelProto.FromString(tokenizer.files[SENTENCEPIECE_FILE])
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    unknown = next(piece.piece for piece in proto.pieces if piece.type == kinds.UNKNOWN)
    symbols = sorted((piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    model: models.Model
    if trainer.model_type == TrainerSpec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    elif trainer.model_type in (TrainerSpec.BPE, TrainerSpec.CHAR):
        # SentencePiece joins whichever neighbours make the best-scored piece, however that piece is divided.
        ranked = sorted((piece for piece in proto.pieces if piece.type == kinds.NORMAL), key=lambda piece: -piece.score)
        halves = ((each.piece[:cut], each.piece[cut:]) for each in ranked for cut in range(1, len(each.piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    else:
        raise UserError("A word-level SentencePiece model cannot be exported; use a BPE or unigram one.")

    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps += [normalizers.Precompiled(rules.precompiled_charsmap)]
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z"), "")]
        steps += [normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    if rules.add_dummy_prefix:
        steps += [normalizers.Prepend(_SPACE)]
    steps += [normalizers.Replace(" ", _SPACE)]
    converted = tokenizers.Tokenizer(model)
    converted.normalizer = normalizers.Sequence(steps)
    if symbols and trainer.model_type != TrainerSpec.UNIGRAM:
        # A user's symbol is never merged or divided: it is cut out first, and then looked up whole.
        pattern = tokenizers.Regex("|".join(map(re.escape, symbols)))
        converted.pre_tokenizer = pre_tokenizers.Split(pattern, behavior="isolated")
        converted.model.ignore_merges = True
    restore = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence(restore + [decoders.Strip(" ", left=1)] * rules.add_dummy_prefix)
    converted.add_special_tokens([piece.piece for piece in proto.pieces if piece.type == kinds.CONTROL])
    return JsonTokenizer.around(converted, None if tokenizer.end_id is None else tokenizer.pieces[tokenizer.end_id])
