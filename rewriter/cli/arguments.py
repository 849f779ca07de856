"""A computation's arguments, from `--arg` and from the columns of `--data`."""

import json
import math
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

from rewriter.api.data import TableClients, clients_from_table
from rewriter.language.program import Program
from rewriter.language.types import FederatedType, StructType, TensorType, Type
from rewriter.runtime import Shards

_SHARDS, _MAX_SHARD_SIZE = 16, 10_000

# How `--json` writes what JSON has no number for.
_NOT_FINITE = {None: math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def gather_arguments(comp: Program, options: Namespace) -> tuple[list[Any], TableClients | None]:
    """The arguments in order, and the table that the clients' came from."""
    parameters = _parameters(comp)
    values: dict[str, Any] = {}
    for option in options.arg:
        name, has_value, text = option.partition("=")
        name = name if name in parameters else name.strip()
        if not has_value or name not in parameters:
            known = ", ".join(f"{name} ({type_})" for name, type_ in parameters.items()) or "none"
            raise ValueError(f"--arg takes NAME=JSON, not {option!r:.80}; the parameters of {comp.name} are: {known}")
        if name in values:
            raise ValueError(f"--arg {name} is given twice")
        values[name] = _from_json(name, text, parameters[name])
    missing = {name: type_ for name, type_ in parameters.items() if name not in values}
    members = {name: type_.member for name, type_ in missing.items() if _is_per_client(type_)}
    for name, type_ in missing.items():
        if name not in members or options.data is None:
            table_option = "--data TABLE --client-column COLUMN, or " * (name in members)
            raise ValueError(f"{comp.name} needs {name}, of type {type_}: give {table_option}--arg {name}=JSON")
    if (options.data is None) != (options.client_column is None):
        raise ValueError("--data and --client-column go together")
    table = None
    if options.data is not None:
        if not members:
            raise ValueError(f"--data has nothing to bind to: {comp.name} has no client parameter that lacks a value")
        names = options.names and options.names.split(",")
        table = clients_from_table(
            options.data, options.client_column, StructType(members), decimal=options.decimal, names=names
        )
        values |= {name: [client[name] for client in table] for name in members}
    if options.dask is not None:
        held = [name for name, type_ in parameters.items() if _is_per_client(type_) and isinstance(values[name], list)]
        if not held:
            warnings.warn(f"{comp.name} has no client argument for --dask to share out, so it runs here", stacklevel=1)
        # Arguments of different lengths stay whole, for the call to refuse.
        if len({len(values[name]) for name in held}) == 1:
            values |= {name: _sharded(values[name]) for name in held}
    return [values[name] for name in parameters], table


def _is_per_client(type_: Type) -> TypeGuard[FederatedType]:
    return isinstance(type_, FederatedType) and not type_.all_equal


def _sharded(clients: list[Any]) -> Shards:
    """The shards do not depend on the cluster, so neither does the result."""
    size = min(max(1, math.ceil(len(clients) / _SHARDS)), _MAX_SHARD_SIZE)
    return Shards(partial(list, clients[start : start + size]) for start in range(0, len(clients), size))


def _parameters(comp: Program) -> dict[str, Type]:
    """A parameter that has no name goes by its position."""
    parameter = comp.type_signature.parameter
    if isinstance(parameter, StructType):
        return {name or str(index): part for index, (name, part) in enumerate(parameter.items())}
    return {} if parameter is None else {comp.parameter_name: parameter}


def _from_json(name: str, text: str, type_: Type) -> Any:
    try:
        value = json.loads(Path(text[1:]).expanduser().read_bytes() if text.startswith("@") else text)
        return _with_floats(value, type_)
    except (ValueError, RecursionError) as error:
        examples = 'write values as in 0.5, true, "text", [1, 2] and {"field": 1}, in quotes for the shell'
        raise ValueError(f"--arg {name}: {text!r:.80} is not JSON ({error}); {examples}") from None


def _with_floats(value: Any, type_: Type) -> Any:
    """Reads back `null` and the infinities, where the type has a float. The call checks everything else."""
    if isinstance(type_, StructType):
        if isinstance(value, dict):
            return {key: _with_floats(x, type_[key]) if key in type_.names else x for key, x in value.items()}
        fits = isinstance(value, list) and len(value) == len(type_)
        return list(map(_with_floats, value, type_)) if fits else value
    if isinstance(type_, FederatedType) and type_.all_equal:
        return _with_floats(value, type_.member)
    if isinstance(value, list):
        return [_with_floats(item, type_.parts[0] if type_.parts else type_) for item in value]
    is_float = isinstance(type_, TensorType) and type_.dtype.kind == "f"
    return _NOT_FINITE.get(value, value) if is_float and isinstance(value, str | None) else value
