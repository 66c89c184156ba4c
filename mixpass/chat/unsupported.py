"""What a client may send that mixpass does not act on. It is refused if the answer would differ, and else logged."""

import logging
from typing import Any

MOST_NOTICES, LONGEST_NAME = 256, 80

# Fields of OpenAI's and Anthropic's APIs, vLLM and SGLang that shape an answer. Where a route lacks one, it is refused,
# unless it has one of these values, which ask for nothing.
SHAPING_FIELDS: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "best_of": (1,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "suffix": ("",),
    "logprobs_mode": ("raw", "raw_logprobs"),
    **dict.fromkeys(("tools", "functions", "mcp_servers", "documents", "stop_sequences", "bad_words"), ([],)),
    **dict.fromkeys(("background", "echo", "logprobs", "top_logprobs", "use_beam_search"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "continue_final_message"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_routed_experts", "return_hidden_states"), (False,)),
    **dict.fromkeys(("prompt", "messages", "input", "system", "instructions", "prompt_embeds", "audio"), ()),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "grammar", "stop_regex", "allowed_token_ids"), ()),
    **dict.fromkeys(("prompt_logprobs", "logits_processors", "custom_logit_processor", "lora_path"), ()),
    **dict.fromkeys(("chat_template", "reasoning_effort", "moderation", "container"), ()),
}

_noticed: set[tuple[str, str]] = set()


def log_no_effect(kind: str, name: str) -> None:
    """Logs each thing once. Clients choose the names, so their length and their number are bounded."""
    notice = kind, name[:LONGEST_NAME]
    if notice not in _noticed and len(_noticed) < MOST_NOTICES:
        _noticed.add(notice)
        logging.getLogger(__name__).warning("The %s %a is accepted, and has no effect", *notice)
