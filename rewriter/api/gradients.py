"""Gradients and `vmap`, which can be used inside a trace, or called on arrays outside one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rewriter.api.decorators import PolymorphicComputation
from rewriter.tracing import gradients, is_traced_call, vectorising


@functools.wraps(gradients.grad, assigned=["__doc__"])
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    return _anywhere(gradients.grad(f, argnums, has_aux))


@functools.wraps(gradients.value_and_grad, assigned=["__doc__"])
def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    return _anywhere(gradients.value_and_grad(f, argnums, has_aux))


@functools.wraps(vectorising.vmap, assigned=["__doc__"])
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    return _anywhere(vectorising.vmap(f, in_axes, out_axes))


def _anywhere(traced: Callable[..., Any]) -> Callable[..., Any]:
    compiled = PolymorphicComputation(traced, is_local=True)

    @functools.wraps(traced)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (traced if is_traced_call(args, kwargs) else compiled)(*args, **kwargs)

    return call
