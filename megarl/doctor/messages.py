"""What the doctor's ranks tell each other.

Anyone who reaches the store's port can write to it. So messages are JSON, and an order can only
name one of the checks that its rank offers.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

from megarl.doctor.probe import Failure

Check = Callable[..., Any]  # with plain arguments, and an annotated result


class Order(NamedTuple):
    """Rank 0's message that has a rank run a check."""

    check: str | None  # None only shows that rank 0 is alive
    arguments: tuple[str | int | float, ...]
    seconds: float

    @classmethod
    def of(cls, call: "partial[Any] | None", seconds: float) -> "Order":
        return cls(call.func.__name__, call.args, seconds) if call else cls(None, (), seconds)

    def run(self, offered: Sequence[Check]) -> object:
        if self.check is None:
            return None
        for check in offered:
            if check.__name__ == self.check:
                return check(*self.arguments)
        return Failure(f"its megarl has no check {self.check}")


def read_order(data: bytes) -> Order | int:
    """An order, or the status with which to exit."""
    try:
        message: Order | int = _adapter(Order | int).validate_json(data)
    except ValidationError:
        raise ValueError("what came from there is no message of this megarl's doctor") from None
    return message


def write_answer(result: object) -> str:
    return json.dumps([None, result.reason] if isinstance(result, Failure) else [result, None])


def read_answer(data: bytes, check: Check) -> Any:
    """The result of `check` on another rank, or a `Failure`."""
    try:
        result, reason = _adapter(tuple[Any, str | None]).validate_json(data)
        if reason is not None:
            return Failure(reason)
        return _adapter(get_type_hints(check)["return"]).validate_python(result)
    except ValidationError:
        return Failure("its answer is none that this megarl knows")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
