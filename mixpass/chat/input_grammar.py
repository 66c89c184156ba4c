"""A custom tool's Lark grammar, rewritten for its input as a call holds it: inside a JSON string."""

import json
import re
from functools import partial

import regex

from mixpass.errors import RequestError
from mixpass.runtime.settings import check_limit

LONGEST_INPUT_GRAMMAR = 2**16  # characters
AS_WRITTEN = "(?-i:"  # It opens each escape in a rewritten regex.
ESCAPED = '"\\\n\r\t'  # as a JSON string spells them. It gets no other control character.
LARK_PIECE = re.compile(
    r"""(?P<comment>(?://|\#).*)
    | (?P<first>"(?:\\.|[^"\\])+")\s*\.\.\s*(?P<last>"(?:\\.|[^"\\])+")
    | (?P<text>"(?:\\.|[^"\\])*")(?P<folds>i\b)?
    | /(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)
    | %import\s+common\.(?P<common>\w+)(?:\s*->\s*(?P<alias>\w+))?
    | %import\s+common\s*\((?P<commons>[\w\s,]+)\)
    | (?P<ignore>%ignore) | (?P<foreign>%\w+|<[^\s>]+>|@\w+)
    | ->\s*[\w-]+ | (?:^[ \t]*[?!])?(?P<rule>\b_?[a-z][\w-]*)""",
    re.VERBOSE | re.MULTILINE,
)
REGEX_PIECE = regex.compile(
    r"""(?P<operator>\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{[\d,\s]*\}|\\[AzbB]|[()|*+?^$])
    | (?P<set>\[\^?\]?(?:\\.|(?&set)|[^\]\\])*+\]) | \\[pPxu]\{[^}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\. | .""",
    regex.VERBOSE | regex.DOTALL,
)
# Those of Lark's common terminals that can match a character which JSON escapes.
COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "WS": r"[ \t\r\n]+", "WS_INLINE": r"[ \t]+"}
COMMON |= {"ESCAPED_STRING": r'"([^"\\\n]|\\.)*"', "SH_COMMENT": r"#.*", "CPP_COMMENT": r"\/\/.*"}
COMMON |= {"SQL_COMMENT": r"--.*", "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/"}


def json_string_rule(grammar: str) -> str:
    """The texts of a Lark grammar, as they are spelled between the quotes of a JSON string."""

    def imported(name: str, alias: str) -> str:
        return f"{alias}: {_escaped_regex(COMMON[name])}" if name in COMMON else f"%import common.{name} -> {alias}"

    def escaped(piece: re.Match[str], as_terminal: bool = False) -> str:
        if piece["ignore"] and as_terminal:
            raise ValueError(
                "%ignore is not supported where a regex matches a quote, a backslash, a tab or a line break"
            )
        if name := piece["rule"] or piece["ignore"]:
            return f"RULE_{name.upper()}" if as_terminal else name
        if piece["foreign"]:
            raise ValueError(f"{piece[0][:80]} is not supported")
        if piece["first"]:
            return _escaped_regex("[{}-{}]".format(*(re.escape(json.loads(piece[end])) for end in ("first", "last"))))
        if piece["folds"]:
            return _escaped_regex(re.escape(json.loads(piece["text"])), "i")
        if piece["text"]:
            return json.dumps(json.dumps(json.loads(piece["text"]), ensure_ascii=False)[1:-1], ensure_ascii=False)
        if piece["regex"]:
            return _escaped_regex(piece["regex"], piece["flags"])
        names = re.findall(r"\w+", piece["common"] or piece["commons"] or "")
        return "\n".join(imported(name, piece["alias"] or name) for name in names)

    check_limit(len(grammar), LONGEST_INPUT_GRAMMAR, "the grammar's length in characters")
    try:
        if AS_WRITTEN in (rules := LARK_PIECE.sub(escaped, grammar)):
            # The lexer does not go back, and a backslash may belong to this terminal or the next. So all become one.
            rules = "start: RULE_START\n" + LARK_PIECE.sub(partial(escaped, as_terminal=True), grammar)
        return f"%lark {{\n{rules}\n}}"
    except (ValueError, regex.error) as error:
        raise RequestError(f"a custom tool's grammar cannot be enforced: {error}") from None


def _escaped_regex(pattern: str, flags: str = "") -> str:
    """Each piece that matches one character comes to match that character's spelling in JSON."""
    pieces, scopes = [], [set(flags)]  # the flags in each group that is open
    for piece in REGEX_PIECE.finditer(pattern):
        text = piece[0]
        if not piece["operator"]:
            text = (r"[\s\S]" if "s" in scopes[-1] else r"[^\n]") if text == "." else text
            text = text if piece["set"] or text[0] in "[\\" else f"\\x{{{ord(text):x}}}"
            in_python = regex.sub(r"\\[xu]\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", text)
            spelled = [json.dumps(each)[1:-1] for each in ESCAPED if regex.match(in_python, each, regex.V1)]
            options = [rf'[{text}&&[^"\\\x00-\x1f]]', *(f"{AS_WRITTEN}{re.escape(each)})" for each in spelled)]
            text = f"(?:{'|'.join(options)})"
        elif text == ")":
            scopes = scopes[:-1] or scopes
        elif text[0] == "(":
            on, _, off = text.strip("(?:)").partition("-") if text[-1] in ":)" else ("", "", "")
            scopes = [*(scopes[:-1] if text[-1] == ")" else scopes), (scopes[-1] | set(on)) - set(off)]
        if "x" in scopes[-1]:
            raise ValueError("the flag x is not supported")
        pieces.append(text)
    return f"/{''.join(pieces)}/{flags}"
