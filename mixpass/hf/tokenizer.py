"""Loads a checkpoint's tokenizer, so that it gives the ids and the chat format that the model was trained on."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.models.gpt2 import tokenization_gpt2
from transformers.utils import cached_file

from mixpass.errors import ConfigError, loading
from mixpass.hf import transformers_private

Name = str | os.PathLike[str]

TEKKEN = "tekken.json"  # Mistral's own file
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", TEKKEN)
# The releases whose chat format is a Python file, by model type, and the tokens that both formats are made of.
FORMATS = {"deepseek_v32": "DeepSeek V3.2", "deepseek_v4": "DeepSeek V4"}
FORMAT_TOKENS = "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜"  # noqa: RUF001
TIKTOKEN_CACHE = "TIKTOKEN_CACHE_DIR"  # empty turns it off
TRUST = "--trust-remote-code (trust_remote_code=True in Python)"


def load_tokenizer(
    name: Name,
    chat_template: str | None = None,
    trust_remote_code: bool = False,
    *,
    model: Name | None = None,
    allow_control_tokens: bool = False,
    **hub: Any,
) -> Any:
    """The tokenizer in a folder or on the Hub, with a chat template if one is to be had.

    `chat_template` is Jinja text, in place of the tokenizer's own. With neither, the checkpoint's config may choose
    one of mixpass's; `model` names that checkpoint if it is not `name`. `hub` is `revision`, `token`, `cache_dir`...
    With `allow_control_tokens`, the commands and the server take a marker that a message quotes for the real one.
    """
    if chat_template is not None:
        check_template(chat_template)
    tokenizer = read_tokenizer(name, trust_remote_code, **hub)
    tokenizer.allow_control_tokens = allow_control_tokens
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    elif not tokenizer.chat_template:
        checkpoint = name if model is None else model
        with loading(f"the config of {checkpoint}"):
            config, _ = PreTrainedConfig.get_config_dict(checkpoint, **hub)
        if config.get("model_type") in FORMATS:
            _bring_template(tokenizer, config["model_type"])
        elif tekken := _file(name, TEKKEN, hub):
            _bring_mistral_template(tokenizer, tekken)
    return tokenizer


def read_tokenizer(name: Name, trust_remote_code: bool = False, **hub: Any) -> Any:
    """The tokenizer as it is stored. Where its files are missing, transformers would make one up, so this checks."""

    def has(file: str) -> bool:
        return _file(name, file, hub) is not None

    with loading(f"the tokenizer of {name}"):
        if not os.path.isdir(name) and (os.path.isabs(name) or os.path.exists(name)):
            raise ConfigError("it is not a folder")
        settings = get_tokenizer_config(name, **hub)
        if remote := _remote_class(settings):
            if trust_remote_code:
                return _run_remote_class(remote, name, hub)
            advice = f"read that code and give {TRUST}, or name another tokenizer with --tokenizer"
            if not has("tokenizer.json"):
                raise ConfigError(f"it is the checkpoint's own class, {remote}: {advice}")
            _note(f"{name} has its own tokenizer class, {remote}, which needs {TRUST}. Using its tokenizer.json.")
            return transformers.PreTrainedTokenizerFast.from_pretrained(name, **hub)
        known = getattr(transformers, settings.get("tokenizer_class") or "", transformers.PreTrainedTokenizerFast)
        wanted = known.vocab_files_names.values()  # a tokenizer of bytes needs no file
        if wanted and not any(map(has, (*VOCABULARY_FILES, *wanted))):
            fault = "found no tokenizer files, such as tokenizer.json"
            if has("tiktoken.model"):
                fault = "tiktoken.model does not say how to split text, and tokenizer_config.json names no code for it"
            raise ConfigError(f"{fault}: name a tokenizer with --tokenizer")
        # With mistral-common installed, transformers would pick a class that has no chat template or added tokens.
        options: dict[str, Any] = {"config": _stand_in_config(name, hub), "mistral_format": False}
        if not settings and has(TEKKEN) and not has("tokenizer.json"):  # Its conversion does not name these.
            options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options, **hub)


def tekken_of(tokenizer: Any) -> Any:
    """mistral-common's own tokenizer, if this one wraps it. The wrapper knows neither added tokens nor bytes."""
    instruct = getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None)
    return instruct and instruct.tokenizer


def known_ids(tokenizer: Any) -> set[int]:
    """The ids that the tokenizer can decode. A model's vocabulary is often padded beyond them."""
    if tekken_of(tokenizer):
        return set(range(len(tokenizer)))
    return {*tokenizer.get_vocab().values(), *tokenizer.added_tokens_decoder}


def sanitizes_every_turn(tokenizer: Any) -> bool:
    """Whether the tokenizer asks that even an assistant's markers be text. transformers 5.17 only stores the key."""
    return bool(getattr(tokenizer, "sanitize_control_tokens", tokenizer.init_kwargs.get("sanitize_control_tokens")))


def template_variables(template: str) -> set[str]:
    """The template's variables that a caller may set. It raises if the template is not valid Jinja."""
    # Not the tokenizer's own method: Kimi's hides these parameters, and lists variables of its template.
    reserved = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return set(transformers_private.get_template_variables(template)) - {"messages", *reserved}


def takes_tools(template: str) -> bool:
    return "tools" in transformers_private.get_template_variables(template)


@contextmanager
def using_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Jinja's, or transformers' for several templates with no default
        place = f", line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise ConfigError(f"cannot use the chat template{place}: {error}. Give another by --chat-template") from error


def check_template(template: str) -> None:
    if not template.strip():
        raise ConfigError("the chat template is empty")
    with using_template():
        variables = transformers_private.get_template_variables(template)
    if "messages" not in variables:
        raise ConfigError("the chat template never reads `messages`, so all chats would be alike. It must be Jinja")


def _file(name: Name, file: str, hub: dict[str, Any]) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def _note(message: str) -> None:
    print(f"mixpass: {message}", file=sys.stderr)


def _stand_in_config(name: Name, hub: dict[str, Any]) -> Any:
    """A bare config for a model type that transformers lacks, such as `kimi_k2`, whose rope settings would fail."""
    config, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if config.get("model_type") in CONFIG_MAPPING:
        return None
    return PreTrainedConfig(**{key: config[key] for key in ("model_type", "tokenizer_class") if key in config})


def _remote_class(settings: dict[str, Any]) -> str | None:
    """The checkpoint's own tokenizer class, if `auto_map` names one. Of a Python class and a fast one, the latter."""
    classes = settings.get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    return classes if isinstance(classes, str) else next(filter(None, reversed(classes or [])), None)


def _run_remote_class(remote: str, name: Name, hub: dict[str, Any]) -> Any:
    """Loads the checkpoint's class. AutoTokenizer overrides it for some model types, and runs the config's code."""
    # Moonshot's classes import this function from where transformers 4 had it.
    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)
    kind = get_class_from_dynamic_module(remote, name, **hub)
    kind.register_for_auto_class()  # so that save_pretrained copies the code
    # tiktoken caches even a local file by its path, and would give the ids of whatever once lay there.
    chosen = TIKTOKEN_CACHE in os.environ
    os.environ.setdefault(TIKTOKEN_CACHE, "")
    try:
        return kind.from_pretrained(name, trust_remote_code=True, **hub)
    finally:
        if not chosen:
            os.environ.pop(TIKTOKEN_CACHE, None)


def _bring_template(tokenizer: Any, model_type: str) -> None:
    release, vocabulary = FORMATS[model_type], tokenizer.get_vocab()
    if missing := [token for token in FORMAT_TOKENS.split() if token not in vocabulary]:
        _note(f"the chat template for {release} is not used, because the tokenizer lacks {', '.join(missing)}")
        return
    folder = files("mixpass.hf") / "chat_templates"
    tokenizer.chat_template = "".join((folder / f"{part}.jinja").read_text("utf-8") for part in ("dsml", model_type))
    _note(f"the tokenizer has no chat template, so mixpass brings its own for {release} ({model_type}.jinja)")


def _bring_mistral_template(tokenizer: Any, tekken: str) -> None:
    try:
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    except ImportError:  # It is not installed, or too old.
        return
    with loading(f"a chat template for {tekken}"):
        tokenizer.chat_template = convert_tokenizer_to_chat_template(tekken)
    _note(f"the tokenizer has no chat template, so mistral-common makes one from {TEKKEN}")
