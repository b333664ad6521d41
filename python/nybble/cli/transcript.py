"""A reply as a person reads it."""

from nybble.generation import CompletionOutput
from nybble.replies.dialects import END_THINK, THINK, ReplyParser


class Transcript:
    """Shows reasoning between think tags, however the model marks it, and keeps the rest."""

    def __init__(self, parser: ReplyParser) -> None:
        self.content = ""
        self._parser = parser
        self._in_reasoning = False

    def add(self, news: CompletionOutput) -> str:
        shown = ""
        for kind, text in self._parser.add(news.text, last=news.finished()):
            if (kind == "reasoning") != self._in_reasoning:
                self._in_reasoning = not self._in_reasoning
                shown += f"{THINK}\n" if self._in_reasoning else f"\n{END_THINK}\n\n"
            shown += text
            if kind == "content":
                self.content += text
        return shown
