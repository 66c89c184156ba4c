"""One compiled model a family, shared by many engines, and the unmodified model as the oracle."""

import functools
from dataclasses import replace

import torch

import mixpass
from mixpass.generation.generate import generate
from mixpass.runtime.engine import Engine
from tests import zoo

PAGE = 4


def compile_exactly(model, **options):
    exact = {"kv_cache_dtype": "auto", "backend": "reference", "compiler": "eager"}
    return mixpass.compile(model, page_size=PAGE, max_cache_tokens=8192, **exact, **options)


@functools.cache
def compiled(name="deepseek_v3"):
    return compile_exactly(zoo.build(name))


@functools.cache
def oracle(name="deepseek_v3"):
    return zoo.build(name)


def new_engine(name="deepseek_v3", **options):
    runner = compiled(name).engine.runner
    return Engine(runner, replace(runner.options, **{"batch_max_tokens": 16} | options))


def generate_on(engine, *args, **kwargs):
    return generate(engine, None, *args, **kwargs)


def prompt(length, seed=0):
    return torch.randint(
        1, zoo.VOCAB, (length,), generator=torch.Generator().manual_seed(1000 * seed + length)
    ).tolist()


def padded(prompts, side="left"):
    rows = [torch.tensor(each) for each in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def expected(ids, model=None, **settings):
    return (model or oracle()).generate(torch.tensor([ids]), **settings)[0, len(ids) :].tolist()


def drain(engine):
    steps = []
    while engine.busy:
        steps.append(engine.step())
    assert engine.stats.used_pages == 0
    return steps


class Recorder:
    """A streamer."""

    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


@functools.cache
def tokenizer():
    """One character a token."""
    import tokenizers
    import transformers

    vocabulary = {chr(0x100 + token): token for token in range(zoo.VOCAB)}
    for token, letter in enumerate("abcdef"):  # transformers' stop strings probe with these
        del vocabulary[chr(0x100 + token)]
        vocabulary[letter] = token
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
