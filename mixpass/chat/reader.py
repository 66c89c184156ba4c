"""Splits an answer's text, as it comes, into reasoning, content and tool calls. How it is cut makes no difference."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing.response_templates import load_response_template

from mixpass.chat.arguments import Schema
from mixpass.chat.calls import (
    CALLS,
    CallParser,
    Calls,
    Ending,
    Mark,
    NoCall,
    SyntaxParser,
    TemplateParser,
    Unfinished,
    marks_of,
)
from mixpass.hf.tool_formats import REASONING_MARKS, CallSyntax

REASONING_FIELDS, SECTION_END_FIELD = ("thinking", "reasoning", "reasoning_content"), "end_of_calls"


class ToolCall(NamedTuple):
    place: int  # among the answer's calls
    id: str
    name: str
    arguments: str


class Passage(NamedTuple):
    text: str
    is_reasoning: bool


class Region(NamedTuple):
    """A stretch of reasoning or content."""

    is_reasoning: bool = False
    opening: Mark | None = None
    closing: Mark | None = None


REASONING = tuple(
    Region(True, Mark.of(r"\A\s{0,8}" + regex.escape(opening)), Mark.of(regex.escape(closing)))
    for opening, closing in REASONING_MARKS
)


class Layout(NamedTuple):
    """The parts that an answer may have."""

    regions: tuple[Region, ...]
    outside: Region | None  # what lies between the regions; with None, that is only markup
    calls: CallParser | None
    markup: str  # a text that holds every special token that the reader must see

    @classmethod
    def of_syntax(cls, syntax: CallSyntax, tools: dict[str, Schema]) -> "Layout":
        markup = " ".join([*syntax, *map(" ".join, REASONING_MARKS)]).replace("\\", "").replace("?", "")
        return cls(REASONING, Region(), SyntaxParser(syntax, tools), markup)

    @classmethod
    def of_template(cls, template: dict[str, Any], tools: dict[str, Schema]) -> "Layout":
        fields = load_response_template(template).fields
        regions = {name: Region(name in REASONING_FIELDS, *marks_of(each)) for name, each in fields.items()}
        section_end, calls = regions.pop(SECTION_END_FIELD, Region()).opening, regions.pop(CALLS, None)
        outside = next((each for each in regions.values() if not each.opening), None)
        return cls(
            tuple(each for each in regions.values() if each.opening),
            Region() if calls and not calls.opening else outside,
            calls and TemplateParser(template, tools, section_end),
            json.dumps(template["fields"], ensure_ascii=False).replace("\\", ""),
        )


@dataclass(frozen=True)
class ReplyFormat:
    """How to read an answer. The choices of one chat share it."""

    layout: Layout
    prefix: str  # the part of the answer that the prompt holds, such as <think>
    name_call: Callable[[str, int], str]
    most_calls: int | None  # With 0, whatever looks like a call is content.
    permits: Callable[[str, str], bool]  # by its name and arguments. Any other call is content.
    calls_come_first: bool = False  # A grammar allows calls or an answer, so a call within an answer is a quotation.

    @property
    def markup(self) -> str:
        return self.layout.markup


@dataclass
class _Draft:
    """Calls within the reasoning. They are made if the model stops without going on to an answer."""

    calls: Calls = field(default_factory=list)
    text: str = ""
    sequel: str = ""  # the reasoning after them


class MessageReader:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self.calls: list[ToolCall] = []
        self._format, self._layout = reply_format, reply_format.layout
        self._parser = self._layout.calls if reply_format.most_calls != 0 else None
        self._text, self._at = reply_format.prefix, 0  # All before `_at` has been read.
        self._prompted = 0  # The text up to here is the prompt's, and no part of the reply.
        self._region: Region | None = None
        self._opened_at = -1
        self._checked: int | None = None  # In a call, how far it has been searched for its end.
        self._draft: _Draft | None = None
        self._parts: list[Passage | ToolCall] = []
        self._blank = ""  # Whitespace is held, since that around calls is not content.
        self._follows_reasoning = self._follows_call = self._has_content = False
        self._read(Ending.NOT_YET)
        self.calls, self._parts, self._blank, self._draft, self._prompted = [], [], "", None, len(self._text)

    @property
    def is_calling(self) -> bool:
        return self._checked is not None

    @property
    def is_reasoning(self) -> bool:
        return self._in_reasoning and not self.is_calling

    @property
    def has_all_calls(self) -> bool:
        return bool(self.calls) and len(self.calls) == self._format.most_calls

    def feed(self, text: str) -> None:
        if text:
            self._text += text
            self._read(Ending.NOT_YET)

    def finish(self, cut_short: bool) -> None:
        """A model that stops by itself may leave out its last call's closing mark. A call that was cut is content."""
        self._read(Ending.CUT if cut_short else Ending.STOPPED)
        if (draft := self._draft) and not cut_short:
            self._draft = None
            self._add_calls(draft.calls)
            self._say(draft.sequel)
        self._release_draft()
        if not self.calls:
            self._add(self._blank.lstrip("\n") if self._follows_reasoning else self._blank, False)

    def take_parts(self) -> list[Passage | ToolCall]:
        """What has been read since the last time, in the order in which it was written."""
        taken, self._parts = self._parts, []
        return taken

    @property
    def _in_reasoning(self) -> bool:
        return bool((region := self._region or self._layout.outside) and region.is_reasoning)

    def _watched(self) -> Iterator[tuple[Mark | None, Region | None]]:
        """The marks that count at this point, each with the region that it opens, if any."""
        if region := self._region or self._layout.outside:
            yield region.closing, None
        if not self._region:
            yield from ((each.opening, each) for each in self._layout.regions)
        if self._parser and (not self._region or self._region.is_reasoning):
            if not (self._format.calls_come_first and self._has_content):
                yield self._parser.opening, None
            if self._follows_call:
                yield self._parser.section_end, None

    def _read(self, ending: Ending) -> None:
        while not self.has_all_calls and (self._read_call if self.is_calling else self._read_to_mark)(ending):
            pass

    def _read_to_mark(self, ending: Ending) -> bool:
        """Reads up to the next mark, and acts on it. False if that takes more text."""
        goes_on = ending is Ending.NOT_YET
        found: list[tuple[Any, ...]] = []  # The earliest mark wins; at a tie, one still in doubt, or a region's.
        for mark, region in self._watched():
            opens_call = bool(self._parser and mark is self._parser.opening)
            if mark and (match := mark.pattern.search(self._text, self._at, partial=goes_on or opens_call)):
                closes = self._region and mark is self._region.closing and not match.partial
                if match[0] or closes or (region and not match.partial and match.start() > self._opened_at):
                    is_certain = not (goes_on and _is_pending(mark, match))
                    found.append((match.start(), is_certain, opens_call, -match.end(), len(found), mark, region))
        if not found:
            self._pass_text(len(self._text))
            return False
        start, is_certain, opens_call, minus_end, _, mark, region = min(found)
        if start > self._at:  # The text before it may change which marks count.
            self._pass_text(start)
            return True
        if not is_certain:
            return False
        if opens_call:
            self._checked = -minus_end
        elif self._parser and mark is self._parser.section_end:
            text = self._take_text(-minus_end)
            if self._draft:
                self._draft.text, self._draft.sequel = self._draft.text + self._draft.sequel + text, ""
        else:
            if self._draft and self._draft.sequel.strip():
                self._release_draft()
            self._follows_reasoning |= self._in_reasoning
            self._region, self._at = region, -minus_end
            self._opened_at = start if region else self._opened_at
        return True

    def _read_call(self, ending: Ending) -> bool:
        """Tries the call up to its next checkpoint. False if that takes more text."""
        assert self._parser and self._checked is not None
        text, checkpoint, goes_on = self._text, self._parser.checkpoint, ending is Ending.NOT_YET
        match = checkpoint.pattern.search(text, self._checked, partial=goes_on) if self._checked <= len(text) else None
        if goes_on and (not match or _is_pending(checkpoint, match)):
            self._checked = match.start() if match else max(self._checked, len(text))
            return False
        calls: Calls = []
        try:
            if match:
                self._checked = max(match.end(), match.start() + 1)
                text, ending = text[: match.end()], Ending.NOT_YET
            calls, end = self._parser.parse(text, self._at, ending)
        except Unfinished:
            if match:
                return True
            end = len(text)
        except NoCall as failure:
            end = failure.end
        self._checked = None
        if not calls or end <= self._prompted or not all(self._format.permits(*each) for each in calls):
            self._pass_text(max(end, self._at + 1))
        elif self._in_reasoning:
            if self._draft and self._draft.sequel.strip():
                self._release_draft()
            draft = self._draft or _Draft()
            self._draft = _Draft(draft.calls + calls, draft.text + draft.sequel + self._take_text(end))
            self._follows_call = True
        else:
            self._release_draft()
            self._add_calls(calls)
            self._at = end
        return True

    def _take_text(self, end: int) -> str:
        text, self._at = self._text[max(self._at, self._prompted) : end], end
        return text

    def _pass_text(self, end: int) -> None:
        text = self._take_text(end)
        if self._in_reasoning:
            self._follows_call &= not text.strip()
            if self._draft:
                self._draft.sequel += text
            else:
                self._add(text, True)
        elif self._region or self._layout.outside:
            self._say(text)

    def _release_draft(self) -> None:
        if draft := self._draft:
            self._draft, self._follows_call = None, False
            self._add(draft.text + draft.sequel, True)

    def _add_calls(self, found: Calls) -> None:
        for name, arguments in found:
            if not self.has_all_calls:
                place = len(self.calls)
                self.calls.append(ToolCall(place, self._format.name_call(name, place), name, arguments))
                self._parts.append(self.calls[-1])
        self._blank, self._follows_call = "", True

    def _say(self, text: str) -> None:
        if self.has_all_calls or not (said := text.rstrip()):
            self._blank += text
            return
        self._release_draft()
        whole, self._blank = self._blank + said, text[len(said) :]
        self._add(whole.lstrip("\n") if self._follows_reasoning else whole, False)
        self._follows_reasoning, self._follows_call, self._has_content = False, False, True

    def _add(self, text: str, is_reasoning: bool) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, Passage) and last.is_reasoning == is_reasoning:
            self._parts[-1] = Passage(last.text + text, is_reasoning)
        elif text:
            self._parts.append(Passage(text, is_reasoning))


def _is_pending(mark: Mark, match: Any) -> bool:
    """Whether more text could change this match. `$` matches before a last line break too."""
    return bool(match.partial or (mark.may_grow and match.end() >= len(match.string) - 1))
