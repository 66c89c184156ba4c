"""Text from tokens, against the tokenizer's own decoding of the whole."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mixpass.chat.text import Transcript
from mixpass.hf.spellings import Spellings

PROSE = "so naïve a café, 日本語の文 👩‍👩‍👧 and\n two  spaces \ufffd. "


def byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=275, initial_alphabet=alphabet))
    backend.add_tokens(["<｜é｜>"])  # noqa: RUF001
    return backend


def byte_fallback():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "é", "▁a"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.mark.parametrize(("make", "lead"), [(byte_level, ""), (byte_fallback, " ")])
def test_characters_come_out_whole(make, lead):
    tokenizer, text = transformers.PreTrainedTokenizerFast(tokenizer_object=make()), PROSE + "<｜é｜>"  # noqa: RUF001
    spellings, transcript = Spellings(tokenizer), Transcript()
    pieces = [transcript.add(spellings[token]) for token in tokenizer(text).input_ids]
    assert "".join(pieces) == lead + text and "" in pieces


def test_any_tokens_read_as_the_tokenizer_reads_them():
    tokenizer, draw = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level()), random.Random(0)
    spellings = Spellings(tokenizer)
    for _ in range(300):
        ids, transcript = draw.choices(range(len(tokenizer) + 2), k=12), Transcript()
        text = "".join(transcript.add(spellings[token]) for token in ids) + transcript.add(b"", last=True)
        assert text == tokenizer.decode(ids)


def test_no_part_of_a_stop_string_leaks_and_nothing_else_waits():
    draw = random.Random(0)
    for _ in range(1000):
        stops = ["".join(draw.choices("ab日", k=draw.randint(1, 5))) for _ in range(draw.randint(1, 3))]
        raw, transcript, sent, read = "".join(draw.choices("ab日", k=12)).encode(), Transcript(stops), "", 0
        while read < len(raw) and not transcript.stopped:
            sent += transcript.add(raw[read : (read := read + draw.randint(1, 4))])
            known = raw[:read].decode(errors="ignore")
            assert transcript.stopped == any(stop in known for stop in stops)
            assert transcript.stopped or any(stop.startswith(known.removeprefix(sent)) for stop in stops)
        sent += "" if transcript.stopped else transcript.add(b"", last=True)
        assert sent == known[: min((known.find(stop) for stop in stops if stop in known), default=None)]


def test_a_stop_string_counts_if_it_ends_late_enough():
    draw = random.Random(0)
    for _ in range(1000):
        stops = ["".join(draw.choices("ab", k=draw.randint(1, 4))) for _ in range(2)]
        text, early, transcript, sent = "".join(draw.choices("ab", k=10)), draw.randint(0, 9), Transcript(stops), ""
        for end, letter in enumerate(text, start=1):
            sent += transcript.add(letter.encode(), may_stop=end > early)
            ending = [len(stop) for stop in stops if end > early and text[:end].endswith(stop)]
            assert transcript.stopped == bool(ending)
            if ending:
                assert sent == text[: end - max(ending)]
                break
        else:
            assert sent + transcript.add(b"", last=True) == text and not transcript.stopped
