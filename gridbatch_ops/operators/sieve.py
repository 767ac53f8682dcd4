"""Finding the calls of a record function that would only test some fields and return `None`.

No program can tell whether such a call was made, and Polars does the tests far more quickly. The
function's bytecode is followed with columns in place of values. A path that meets anything else,
or anything that Python and Polars might compute differently, is left to Python.
"""

import dis
import operator
import types
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import polars as pl

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_ORDERED_ALIKE = (pl.String(), pl.Date(), pl.Datetime("us"))
# These change nothing that is followed here. Only a Boolean is ever branched on.
_PASSED_OVER = {"RESUME", "NOP", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS", "TO_BOOL"}
_LOADS = {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"}
_DOUBLE_LOADS = {"LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"}
_MOST_BRANCHES = 32
_MOST_OPERATIONS = 16
_EXACT_AS_FLOAT = 2**53


@dataclass(frozen=True)
class Sieve:
    fields: list[list[str]]
    """Those of each argument that are tested."""
    needs_call: pl.Expr

    @classmethod
    def of(cls, function: object, frames: Sequence[pl.DataFrame]) -> Self | None:
        """For arguments that are rows of these frames. `None` if every call must be made."""
        if type(function) is not types.FunctionType:
            return None
        code = function.__code__
        if code.co_argcount != len(frames) or code.co_kwonlyargcount:
            return None
        walk = _Walk(_steps(code), frames)
        arguments = {name: _Record(n) for n, name in enumerate(code.co_varnames[: len(frames)])}
        idle = walk.idle(0, [], arguments)
        if idle is False or not any(walk.fields):
            return None
        tested = [_column(n, name) for n, names in enumerate(walk.fields) for name in names]
        surely_idle = pl.all_horizontal(pl.col(tested).is_not_null(), idle).fill_null(False)
        return cls(walk.fields, ~surely_idle)

    def columns(self, argument: int, frame: pl.DataFrame) -> list[pl.Series]:
        """What `needs_call` reads of one argument."""
        return [frame[name].alias(_column(argument, name)) for name in self.fields[argument]]


def _column(argument: int, name: str) -> str:
    return f"{argument}:{name}"


@lru_cache(maxsize=16)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


class _LeftToPythonError(Exception):
    pass


class _Record(NamedTuple):
    argument: int


class _Constant(NamedTuple):
    value: object


class _Value(NamedTuple):
    """Never `None` to Python. It is null where Polars cannot say what it would be."""

    expression: pl.Expr
    dtype: pl.DataType
    magnitude: int = 0
    """At least that of any of the values, if they are whole numbers."""
    operations: int = 0


class _Walk:
    def __init__(self, steps: list[dis.Instruction], frames: Sequence[pl.DataFrame]) -> None:
        self._steps, self._frames = steps, frames
        self._numbers = {step.offset: number for number, step in enumerate(steps)}
        self._branches = 0
        self.fields: list[list[str]] = [[] for _ in frames]

    def idle(self, start: int, stack: list[Any], variables: dict[str, Any]) -> pl.Expr | bool:
        """The rows for which the function does nothing more but return `None`."""
        stack, variables = list(stack), dict(variables)
        try:
            for number, step in enumerate(self._steps[start:], start):
                if step.opname in ("RETURN_VALUE", "RETURN_CONST"):
                    result = stack.pop() if step.arg is None else _Constant(step.argval)
                    return isinstance(result, _Constant) and result.value is None
                if step.opcode in dis.hasjrel and step.argval > step.offset:
                    return self._jump(number, stack, variables)
                self._follow(step, stack, variables)
        except _LeftToPythonError:
            pass
        return False

    def _jump(self, number: int, stack: list[Any], variables: dict[str, Any]) -> pl.Expr | bool:
        step = self._steps[number]
        name, target = step.opname.replace("_FORWARD", ""), self._numbers[step.argval]
        if name == "JUMP":
            return self.idle(target, stack, variables)
        self._branches += 1
        if self._branches > _MOST_BRANCHES or not name.startswith("POP_JUMP_IF_"):
            return False
        tested, when = _as_value(stack.pop()), name.removeprefix("POP_JUMP_IF_")
        if when in ("NONE", "NOT_NONE"):
            return self.idle(number + 1 if when == "NONE" else target, stack, variables)
        if tested.dtype != pl.Boolean:
            return False
        jumps = tested.expression if when == "TRUE" else ~tested.expression
        there, here = (self.idle(at, stack, variables) for at in (target, number + 1))
        return False if there is here is False else (jumps & there) | (~jumps & here)

    def _follow(self, step: dis.Instruction, stack: list[Any], variables: dict[str, Any]) -> None:
        name, argument = step.opname, step.argval
        if name in _LOADS or name in _DOUBLE_LOADS:
            loaded = [argument] if name in _LOADS else argument
            if not variables.keys() >= set(loaded):
                raise _LeftToPythonError
            stack += [variables[variable] for variable in loaded]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Constant(argument))
        elif name == "STORE_FAST":
            variables[argument] = stack.pop()
        elif name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]"):
            stack[-2:] = [self._field(*stack[-2:])]
        elif name in ("BINARY_OP", "COMPARE_OP"):
            symbol = step.argrepr if name == "BINARY_OP" else argument
            stack[-2:] = [_operated(symbol, *map(_as_value, stack[-2:]))]
        elif name == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name == "COPY":
            stack.append(stack[-argument])
        elif name == "POP_TOP":
            stack.pop()
        elif name == "RETURN_GENERATOR":  # Resuming it pushes the `None` that `next` sends.
            stack.append(_Constant(None))
        elif name not in _PASSED_OVER or (name == "TO_BOOL" and not _is_boolean(stack[-1])):
            raise _LeftToPythonError

    def _field(self, record: object, key: object) -> _Value:
        if not (isinstance(record, _Record) and isinstance(key, _Constant)):
            raise _LeftToPythonError
        frame, name = self._frames[record.argument], key.value
        if not isinstance(name, str) or name not in frame.schema:
            raise _LeftToPythonError
        value = _plain(pl.col(_column(record.argument, name)), frame[name])
        if name not in self.fields[record.argument]:
            self.fields[record.argument].append(name)
        return value


def _is_boolean(item: object) -> bool:
    return isinstance(item, _Value) and item.dtype == pl.Boolean


def _as_value(item: object) -> _Value:
    if isinstance(item, _Value):
        return item
    value: Any = item.value if isinstance(item, _Constant) else None
    if type(value) is int and abs(value) < 2**63:
        return _Value(pl.lit(value, pl.Int64), pl.Int64(), abs(value))
    if type(value) is float:
        return _Value(pl.lit(value, pl.Float64), pl.Float64())
    if type(value) is str and value.isprintable():  # A lone surrogate is not.
        return _Value(pl.lit(value), pl.String())
    raise _LeftToPythonError


def _plain(expression: pl.Expr, column: pl.Series) -> _Value:
    dtype = column.dtype
    if dtype.is_float():
        return _Value(expression.cast(pl.Float64), pl.Float64())
    if dtype.is_integer():
        extremes: Any = (column.min() or 0, column.max() or 0)
        if (magnitude := max(map(abs, extremes))) < 2**63:
            return _Value(expression.cast(pl.Int64), pl.Int64(), magnitude)
    if dtype in (pl.Boolean, *_ORDERED_ALIKE):
        return _Value(expression, dtype)
    raise _LeftToPythonError


def _operated(symbol: str, left: _Value, right: _Value) -> _Value:
    operations = left.operations + right.operations + 1
    mixed = {left.dtype, right.dtype} == {pl.Int64(), pl.Float64()}
    if mixed and max(left.magnitude, right.magnitude) <= _EXACT_AS_FLOAT:
        left, right = (_Value(v.expression.cast(pl.Float64), pl.Float64()) for v in (left, right))
    if left.dtype != right.dtype or operations > _MOST_OPERATIONS:
        raise _LeftToPythonError
    if symbol in _COMPARISONS:
        result = _COMPARISONS[symbol](_comparable(left), _comparable(right))
        return _Value(result, pl.Boolean(), operations=operations)
    magnitude = (operator.mul if symbol == "*" else operator.add)(left.magnitude, right.magnitude)
    if symbol not in _ARITHMETIC or not left.dtype.is_numeric() or magnitude >= 2**63:
        raise _LeftToPythonError
    result = _ARITHMETIC[symbol](left.expression, right.expression)
    return _Value(result, left.dtype, magnitude, operations)


def _comparable(value: _Value) -> pl.Expr:
    """Polars orders NaN, and Python does not."""
    return value.expression.fill_nan(None) if value.dtype.is_float() else value.expression
