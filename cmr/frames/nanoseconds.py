"""Python's times stop at microseconds. These subclasses carry the nanoseconds beyond."""

import datetime as dt
import operator
import re
from collections.abc import Callable
from typing import Any


def nanoseconds_of(value: object) -> int:
    """Those past the last whole microsecond. The names are the ones that pandas uses."""
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def with_nanoseconds(value: Any, nanoseconds: int) -> Any:
    carry, nanoseconds = divmod(nanoseconds, 1000)
    if carry:
        value += dt.timedelta(microseconds=carry)
    if nanoseconds:
        value = _rebuilt(value, NanoDatetime, NanoTime, NanoTimedelta)
        value.nanosecond = nanoseconds
    return value


def without_nanoseconds(value: Any) -> Any:
    return _rebuilt(value, dt.datetime, dt.time, dt.timedelta)


def _rebuilt(value: Any, datetime: Any, time: Any, timedelta: Any) -> Any:
    if isinstance(value, dt.datetime):
        return datetime(value.year, value.month, value.day, *_clock(value), fold=value.fold)
    if isinstance(value, dt.time):
        return time(*_clock(value), fold=value.fold)
    if isinstance(value, dt.timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    return value


def _clock(value: dt.datetime | dt.time) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, type(plain := without_nanoseconds(self))):
            return NotImplemented
        return compare(
            (plain, self.nanosecond), (without_nanoseconds(other), nanoseconds_of(other))
        )

    return method


def _arithmetic(operate: Callable[[Any, Any], Any]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, dt.datetime | dt.timedelta):
            return NotImplemented
        whole = operate(without_nanoseconds(self), without_nanoseconds(other))
        return with_nanoseconds(whole, operate(self.nanosecond, nanoseconds_of(other)))

    return method


class _Nanoseconds:
    nanosecond = 0

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __add__ = __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda a, b: b - a)

    def __hash__(self) -> int:
        return hash(without_nanoseconds(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_nanoseconds, (without_nanoseconds(self), self.nanosecond)

    def __repr__(self) -> str:
        return f"{without_nanoseconds(self)!r} + {self.nanosecond} ns"


class _Clock(_Nanoseconds):
    def isoformat(self, *arguments: Any, **options: Any) -> str:
        write = without_nanoseconds(self).isoformat
        text: str = write(*arguments, **options)
        if "timespec" in options or len(arguments) > isinstance(self, dt.datetime):
            return text
        text = write(*arguments, **options, timespec="microseconds")
        return re.sub(r"\.\d{6}", rf"\g<0>{self.nanosecond:03}", text, count=1)


class NanoDatetime(_Clock, dt.datetime):
    pass


class NanoTime(_Clock, dt.time):
    pass


class NanoTimedelta(_Nanoseconds, dt.timedelta):
    pass
