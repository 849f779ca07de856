"""Other ways to write one program. Each function takes a term and a `random.Random`."""

import itertools

from rewriter.language.scopes import resolve
from rewriter.language.terms import (
    Block,
    Call,
    Intrinsic,
    Lambda,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
    intrinsic_operands,
    subterms,
)

MAPS = ("federated_map", "federated_map_all_equal", "federated_apply")


def rename(term, random):
    """Gives each binder a name of its own. The other variants start from this, so none can capture a name."""
    sites = resolve(term)
    scopes = [scope for site in sites for scope in site.opens]
    names = {scope: f"n{number}" for scope, number in zip(scopes, random.sample(range(len(scopes)), len(scopes)))}
    built = {}
    for site in sites:
        old, children = site.term, [built[child] for child in site.children]
        if isinstance(old, Reference):
            built[site] = Reference(names.get(site.scope, old.name), old.type_signature)
        elif isinstance(old, Lambda):
            built[site] = Lambda(old.parameter_name and names[site.opens[0]], old.parameter_type, *children)
        elif isinstance(old, Block):
            built[site] = Block(zip(map(names.get, site.opens), children), children[-1])
        else:
            built[site] = old.with_children(children)
    return built[sites[-1]]


def rewritten(term, rewrite):
    """`rewrite` gets each subterm, children first, and returns its replacement."""
    built = {}
    for old in subterms(term):
        built[old] = rewrite(old.with_children(built[child] for child in old.children))
    return built[term]


def reorder_bindings(term, random):
    def reorder(block):
        if not isinstance(block, Block):
            return block
        waiting, ordered = dict(block.locals), []
        while waiting:
            ready = [name for name, value in waiting.items() if not any(each.name in waiting for each in value.free)]
            name = random.choice(ready)
            ordered.append((name, waiting.pop(name)))
        return Block(ordered, block.result)

    return rewritten(rename(term, random), reorder)


def inline_bindings(term, random):
    def inline(block):
        if not isinstance(block, Block) or not block.locals:
            return block
        name, value = random.choice(block.locals)
        uses = {each for child in block.children for each in child.free if each.name == name}
        # A use at a wider type is more than a name.
        if any(each.type_signature != value.type_signature for each in uses):
            return block
        *values, result = (rewritten(child, lambda each: value if each in uses else each) for child in block.children)
        return Block([(other, new) for (other, _), new in zip(block.locals, values) if other != name], result)

    return rewritten(rename(term, random), inline)


def name_subterms(term, random):
    numbers = itertools.count()

    def name(parent):
        is_data = [i for i, child in enumerate(parent.children) if not isinstance(child, Lambda)]
        if isinstance(parent, Lambda | Block) or not is_data or random.random() < 0.7:
            return parent
        children, index = list(parent.children), random.choice(is_data)
        value, reference = children[index], Reference(f"named{next(numbers)}", children[index].type_signature)
        children[index] = reference
        if random.random() < 0.5:
            return Block([(reference.name, value)], parent.with_children(children))
        return Call(Lambda(reference.name, reference.type_signature, parent.with_children(children)), value)

    return rewritten(term, name)


def map_uri(term):
    is_map = isinstance(term, Call) and isinstance(term.function, Intrinsic) and term.function.uri in MAPS
    return term.function.uri if is_map else None


def split_maps(term, random):
    """`map(p -> f(a, b), x)` becomes `map(q -> f(q[0], q[1]), map(p -> <a, b>, x))`."""

    def split(call):
        if not (uri := map_uri(call)):
            return call
        function, value = intrinsic_operands(call)
        body = function.result if isinstance(function, Lambda) else None
        if (
            body is None
            or isinstance(body, Block)
            or not all(c.type_signature.is_local_data for c in body.children)
            or not body.children
        ):
            whole = Reference("whole", value.type_signature.member)
            return call_intrinsic(
                uri, function, call_intrinsic(uri, Lambda("whole", whole.type_signature, whole), value)
            )
        first = Lambda(function.parameter_name, function.parameter_type, Struct(body.children))
        parts = Reference("parts", first.result.type_signature)
        rest = body.with_children(Selection(parts, index=i) for i in range(len(body.children)))
        return call_intrinsic(uri, Lambda("parts", parts.type_signature, rest), call_intrinsic(uri, first, value))

    return rewritten(term, split)


def join_maps(term, random):
    def join(call):
        if not (uri := map_uri(call)):
            return call
        second, inner = intrinsic_operands(call)
        if map_uri(inner) != uri:
            return call
        first, value = intrinsic_operands(inner)
        member = Reference("member", value.type_signature.member)
        return call_intrinsic(uri, Lambda("member", member.type_signature, Call(second, Call(first, member))), value)

    return rewritten(term, join)


VARIANTS = (rename, reorder_bindings, inline_bindings, name_subterms, split_maps, join_maps)
