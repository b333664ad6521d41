"""What the two generating endpoints have in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from nybble.server.engine import Job, News

Json: TypeAlias = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


class View(ABC):
    """Made from a request, it holds the job to run and presents what comes of it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    job: Job

    @abstractmethod
    def choice(self, news: News, *, streamed: bool) -> Json | None:
        """An entry of `choices`; None if a stream has nothing to show for this news."""
