"""Splits one reply into reasoning, content and calls, by a response template, while the reply grows."""

from collections.abc import Mapping
from typing import NamedTuple

from soar.runtime.reading.calls import CallWriter, MalformedCallError, ToolSchema
from soar.runtime.reading.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning
from soar.runtime.reading.literal_calls import LiteralCalls
from soar.runtime.reading.scanner import Found, Pattern, Reading, Scanner
from soar.runtime.reading.tagged_calls import TaggedCall
from soar.runtime.reading.template import CallField, Region, ResponseTemplate
from soar.runtime.reading.trimmer import Trimmer

TEXTS = Reasoning, Content, Arguments  # neighbours of one kind are joined
SLICE = 256  # characters that are read at a time, which bounds each search
# What parts a thought from the answer. The first line keeps its indentation, and a constrained answer any space.
GAP, CONSTRAINED_GAP = Pattern(r"\s*\n|\s*"), Pattern(r"\n{0,2}")


class ReplySetting(NamedTuple):
    """All that a reader needs to know of a request."""

    template: ResponseTemplate
    prefix: str = ""  # the end of the prompt, from where the reply starts
    tools: Mapping[str, ToolSchema] = {}
    allows_parallel_calls: bool = True
    has_grammar: bool = False  # then only what the grammar takes for a thought or a call may be read as one
    is_constrained: bool = False  # the grammar holds its content too, so all of that is content


class ReplyReader:
    """The reader of one reply. It starts in the state in which the prompt has left it, and appends to `events`."""

    def __init__(self, setting: ReplySetting) -> None:
        template = setting.template
        self.setting, self._template = setting, template
        self.events: list[Event] = []
        self.thoughts = self.reasoning_tokens = 0
        self.is_reasoning = self.has_answered = False
        self._unsure_tokens = 0  # of a thought, unless they turn out to close it
        self._is_complete = self._has_opened_content = False
        self._scanner, self._prompt_length = Scanner(), len(setting.prefix)
        self._thought, self._content = Trimmer(), Trimmer(holds_spaces=bool(template.calls or template.content.close))
        self._unframed: list[str] = []  # the text outside all regions, where content has a region of its own
        self._calls = CallWriter(self._emit, setting.tools)
        self._published = 0  # the events that the caller may have seen
        self._steps = self._read()
        self.feed(setting.prefix)
        self._forget_the_prompt()

    @property
    def has_opened_content(self) -> bool:
        return self._has_opened_content or self._content.has_begun

    @property
    def is_in_call(self) -> bool:
        return self._calls.is_open

    def lead(self, text: str) -> int:
        """Takes one token's text, only to find where the answer starts and to count the thought. Its events are void.

        It returns how many of the last characters are not yet placed. Once `has_answered`, they start the answer.
        """
        scanner = self._scanner
        if self.is_reasoning and scanner.is_plain(text):
            self.reasoning_tokens += 1
            return 0
        position = scanner.position
        self._unsure_tokens += self.is_reasoning
        self._step(text)
        if self.is_reasoning and (scanner.position > position or not scanner.held):
            self.reasoning_tokens, self._unsure_tokens = self.reasoning_tokens + self._unsure_tokens, 0
        return scanner.held

    def feed(self, text: str) -> None:
        self._published = len(self.events)
        for start in range(0, len(text), SLICE):
            had_answered = self.has_answered
            self._step(text[start : start + SLICE])
            if self.has_answered and not had_answered:
                self._step("")

    def finish(self, ending: str | None = "") -> None:
        """Reads what is held. `ending` is empty for an end token, a stop string, or None if the reply was cut short."""
        closer = self._template.calls and self._template.calls.region.close
        self._is_complete = ending == "" or bool(ending and closer and closer.first_in(ending))
        self._scanner.has_ended = True
        self._published = len(self.events)
        for _ in self._steps:
            pass
        if self._is_complete and not self.events and not self.thoughts:  # the model has ignored its format
            self._add_content("".join(self._unframed))
        if spaces := self._content.release():
            self._emit(Content(spaces))

    def _step(self, text: str) -> None:
        self._scanner.add(text)
        next(self._steps)

    def _read(self) -> Reading[None]:
        yield from self._thoughts_before_the_answer()
        self.has_answered = True
        self._scanner.start_anew()
        yield  # for `lead`
        scanner, content = self._scanner, self._template.content
        outside = self._skip if content.open else self._add_content
        while found := (yield from scanner.before(self._delimiters(), outside)):
            start = scanner.position
            yield from self._region(found)
            if scanner.position == start:  # a delimiter of no length, which would be found again
                while not (scanner.held or scanner.has_ended):
                    yield
                if not scanner.held:
                    return
                outside(scanner.read(1))

    def _thoughts_before_the_answer(self) -> Reading[None]:
        reasoning, start = self._template.reasoning, -1
        while start < self._scanner.position:
            start = self._scanner.position
            if self._template.content.open:
                yield from self._scanner.before(self._delimiters(), self._skip)
            if not (reasoning and reasoning.open) or (self.thoughts and self.setting.has_grammar):
                return
            if not (yield from self._scanner.take(reasoning.open.after_a_few_spaces)):
                return
            yield from self._read_thought(reasoning)

    def _delimiters(self) -> list[Pattern]:
        """Returns what may come outside the regions. Once the answer has begun, a thought's opener is a mention."""
        content, reasoning, calls, _ = self._template
        may_think = reasoning and (reasoning.repeats or not self.has_answered)
        patterns = (
            may_think and reasoning and reasoning.open,
            calls and calls.region.open,
            content.open or content.close,
        )
        return [each for each in patterns if each]

    def _region(self, found: Found) -> Reading[None]:
        content, reasoning, calls, _ = self._template
        is_call = calls and found.pattern is calls.region.open
        if is_call and self.setting.is_constrained and self._content.has_begun:
            self._add_content(self._scanner.read(len(found.match[0])))
        elif calls and is_call:
            yield from self._read_calls(calls, found)
        else:
            self._scanner.read(len(found.match[0]))
            if reasoning and found.pattern is reasoning.open:
                yield from self._read_thought(reasoning)
            elif found.pattern is content.open:
                self._has_opened_content = True
                self._content.start_another(content.join, stripped="" if self.setting.is_constrained else "\n")
                yield from self._scanner.through(content.closers, self._add_content)
            self._content.pass_markup()

    def _read_thought(self, region: Region) -> Reading[None]:
        self.thoughts += 1
        self.is_reasoning = True
        self._thought.start_another(region.join)
        yield from self._scanner.through(region.closers, self._add_reasoning)
        self.is_reasoning, self._unsure_tokens = False, 0
        yield from self._scanner.take(CONSTRAINED_GAP if self.setting.is_constrained else GAP)

    def _read_calls(self, field: CallField, found: Found) -> Reading[None]:
        """Reads a region of calls. What fails before a name and arguments have begun is content after all."""
        scanner, writer = self._scanner, self._calls
        scanner.record()
        opener = scanner.read(len(found.match[0]))
        name = (found.match[field.name_group] or "").strip() if field.name_group else ""
        try:
            if field.content in ("xml-inline", "kv-lines"):
                yield from TaggedCall(field, scanner, writer, lambda: self._is_complete).read(name)
            else:
                yield from LiteralCalls(field, scanner, writer, not opener.strip(), self.setting.has_grammar).read(name)
        except MalformedCallError:
            written = self._settle(self._content, scanner.stop_recording())
            if writer.is_open:
                writer.abandon(written + self._content.release())
            elif written:
                self._emit(Content(written))
            if self._template.content.open:  # or the rest of the region would be in none
                yield from scanner.through(field.region.closers, self._add_content)
        scanner.stop_recording()

    def _skip(self, text: str) -> None:
        self._unframed.append(self._own(text))

    def _add_reasoning(self, text: str) -> None:
        if settled := self._settle(self._thought, text):
            self._emit(Reasoning(settled))

    def _add_content(self, text: str) -> None:
        if settled := self._settle(self._content, text):
            self._emit(Content(settled))

    def _settle(self, trimmer: Trimmer, text: str) -> str:
        if self._scanner.position - len(text) < self._prompt_length:
            own = self._own(text)
            trimmer.skip(text[: len(text) - len(own)])
            return trimmer.add(own)
        return trimmer.add(text)

    def _own(self, text: str) -> str:
        """Returns the part of a text, which has just been read, that is not the prompt's."""
        return text[max(len(text) - (self._scanner.position - self._prompt_length), 0) :]

    def _emit(self, event: Event) -> None:
        events = self.events
        if len(events) > self._published and isinstance(event, TEXTS) and isinstance(last := events[-1], type(event)):
            last.text += event.text
        else:
            events.append(event)
        if isinstance(event, CallEnd) and event.broken_text is None:
            self._content.pass_markup()

    def _forget_the_prompt(self) -> None:
        """Drops the prompt's own calls, but for one that the reply is to finish."""
        starts = [index for index, event in enumerate(self.events) if isinstance(event, CallStart)]
        del self.events[: starts[-1] if starts and self.is_in_call else None]
        if not self.setting.allows_parallel_calls:
            self._calls.calls_left = 1 - self.is_in_call
