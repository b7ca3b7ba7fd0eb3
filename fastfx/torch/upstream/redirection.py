"""Code that takes the place of a function's own, and passes each call on to a replacement."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_FAST, _STOCK, _CAPTURING = "the replacement", "PyTorch's function", "Dynamo's callback"


def clone(function: FunctionType) -> FunctionType:
    """Return a function that goes on running the present code of `function`."""
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def redirection(stock: FunctionType, replacement: Callable[..., Any], traced: bool) -> CodeType:
    """Return code with the parameters and the place in the source of `stock`.

    It runs with torch's globals, so it carries the replacement among its constants. If `traced`,
    it calls `stock` instead while Dynamo intercepts frames, so that it finds the usual code.
    """
    code = stock.__code__
    template = _template(_parameters(code), code.co_freevars, traced)
    constants: dict[Any, Any] = {_FAST: replacement}
    if traced:
        from torch._C._dynamo import eval_frame

        constants |= {_STOCK: stock, _CAPTURING: eval_frame.get_eval_frame_callback}
    names = {
        name: getattr(code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)
    }
    result = template.replace(
        co_consts=tuple(constants.get(each, each) for each in template.co_consts),
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
        **names,
    )
    if traced:
        actions = eval_frame._FrameAction
        skip_this_frame = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        eval_frame.set_code_exec_strategy(result, skip_this_frame)
    return result


def stock_code(code: CodeType) -> CodeType:
    """Return the code that a `traced` redirection stands for, and any other code as it is."""
    if "_capturing" not in code.co_varnames:
        return code
    functions = (each for each in reversed(code.co_consts) if type(each) is FunctionType)
    return next((f.__code__ for f in functions if f.__code__.co_filename == code.co_filename), code)


def _parameters(code: CodeType) -> tuple[str, str]:
    """Return the source of a function's parameters, and of a call that passes them all on."""
    count, keyword_count = code.co_argcount, code.co_kwonlyargcount
    positional, keywords = code.co_varnames[:count], code.co_varnames[count : count + keyword_count]
    rest = iter(code.co_varnames[count + keyword_count :])
    star = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    declared = [*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars]
    if code.co_posonlyargcount:
        declared.insert(code.co_posonlyargcount, "/")
    passed = [*positional, *star, *(f"{name}={name}" for name in keywords), *stars]
    return ", ".join(declared), ", ".join(passed)


@functools.cache
def _template(parameters: tuple[str, str], cells: tuple[str, ...], traced: bool) -> CodeType:
    declared, passed = parameters
    choice = f"_callee = {_FAST!r}"
    if traced:
        choice = f"_capturing = {_CAPTURING!r}; {choice} if _capturing() is None else {_STOCK!r}"
    # The free variables are never read, but there must be as many as the function has cells.
    free = ", ".join(cells)
    scope: dict[str, Any] = {}
    exec(
        f"def enclosing({free}):\n"
        f" def redirected({declared}): {choice}; return _callee({passed}); [{free}]\n"
        " return redirected",
        scope,
    )
    return scope["enclosing"](*cells).__code__
