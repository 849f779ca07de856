"""Builds the messages that TFF and TensorFlow would, so that tests need neither."""

import itertools

import numpy as np

import rewriter as rw
from rewriter.importers.tff.computations import decode
from rewriter.importers.tff.decoding import DTYPE_NAMES
from rewriter.importers.tff.messages import message_class

DTYPE_NUMBERS = {name: number for number, name in DTYPE_NAMES.items()}
Computation = message_class("Computation")


class Shape(tuple):
    """Marks an attribute as a shape."""


def type_fields(spec):
    type_ = rw.to_type(spec)
    match type_:
        case rw.TensorType():
            sizes = [-1 if size is None else size for size in type_.shape]
            return {"tensor": {"dtype": DTYPE_NUMBERS[type_.dtype.name], "sizes": sizes}}
        case rw.StructType():
            return {"struct": {"elements": [{"name": name, "value": type_fields(t)} for name, t in type_.items()]}}
        case rw.SequenceType():
            return {"sequence": {"element": type_fields(type_.element)}}
        case rw.FunctionType():
            parameter = type_.parameter and type_fields(type_.parameter)
            return {"function": {"parameter": parameter, "result": type_fields(type_.result)}}
    placement = {"value": {"name": type_.placement.name.lower()}}
    return {"federated": {"placement": placement, "all_equal": type_.all_equal, "member": type_fields(type_.member)}}


def as_array(value):
    """Python's numbers are 32 bits wide, as in TensorFlow."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind in "bU":
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)


def tensor_fields(array):
    name = "str" if array.dtype.kind == "U" else array.dtype.name
    values = {"str": [text.encode() for text in array.flat]} if name == "str" else {"content": array.tobytes()}
    return {"dtype": DTYPE_NUMBERS[name], "shape": shape_fields(array.shape), **values}


def shape_fields(shape):
    return {"dimensions": [{"size": -1 if size is None else size} for size in shape]}


def attribute_fields(value):
    match value:
        case dict():
            return value
        case Shape():
            return {"shape": shape_fields(value)}
        case list():
            items = [attribute_fields(item) for item in value]
            return {"list": {kind: [item[kind] for item in items] for kind in items[0]} if items else {}}
        case Function():
            return {"function": {"name": value.name}}
        case np.ndarray():
            return {"tensor": tensor_fields(value)}
        case type():
            return {"dtype": DTYPE_NUMBERS[np.dtype(value).name]}
        case str():
            return {"text": value.encode()}
    return {{bool: "flag", int: "integer", float: "real"}[type(value)]: value}


class Edge:
    """A node's result. `edge[1]` is the node's second."""

    def __init__(self, node, place=0):
        self.node, self.place = node, place

    def __getitem__(self, place):
        return Edge(self.node, place)

    def first(self, count):
        return [self[place] for place in range(count)]

    def __str__(self):
        return f"{self.node}:{self.place}"


class Function:
    def __init__(self, name):
        self.name = name


class Graph:
    """`g.Add(x, 1)` adds a node. Nodes that give no result run in order, as a tf.function's effects do."""

    def __init__(self, library=None):
        self.nodes, self.library, self.effects = [], [] if library is None else library, []

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.node(op, *inputs, **attributes)

    def node(self, op, *inputs, **attributes):
        texts = [str(x if isinstance(x, Edge) else self.Const(value=as_array(x))) for x in inputs]
        listed = [{"key": key, "value": attribute_fields(value)} for key, value in attributes.items()]
        name = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(
            {"name": name, "op": op, "inputs": texts + [f"^{e}" for e in self.effects[-1:]], "attributes": listed}
        )
        return Edge(name)

    def effect(self, edge):
        self.effects.append(edge.node)
        return edge

    def outputs(self, results):
        return [str(self.Identity(x)) for x in (results if isinstance(results, list) else [results])]

    def function(self, arity, build):
        inner, parameters = Graph(self.library), [f"p{i}" for i in range(arity)]
        results = inner.outputs(build(inner, *map(Edge, parameters)))
        names, name = [f"r{i}" for i in range(len(results))], f"f{len(self.library)}"
        inputs, outputs = ([{"name": each} for each in listed] for listed in (parameters, names))
        self.library.append(
            {
                "signature": {"name": name, "inputs": inputs, "outputs": outputs},
                "nodes": inner.nodes,
                "returns": [{"key": key, "value": value} for key, value in zip(names, results)],
                "control_returns": [{"key": each, "value": each} for each in inner.effects],
            }
        )
        return Function(name)


def _binding(type_, names):
    if isinstance(type_, rw.StructType):
        return {"struct": {"elements": [_binding(part, names) for part in type_]}}
    return {"sequence" if isinstance(type_, rw.SequenceType) else "tensor": {"name": next(names)}}


def section(parameter, result, build):
    """`build(g, *leaves)` gives the result's leaves."""
    signature, g, inputs = rw.FunctionType(parameter, result), Graph(), []

    def placeholders():
        for _ in itertools.count():
            inputs.append(g.Placeholder())
            yield str(inputs[-1])

    bound = signature.parameter and _binding(signature.parameter, placeholders())
    returned = _binding(signature.result, iter(g.outputs(build(g, *inputs))))
    graph = message_class("Graph")(nodes=g.nodes, library={"functions": g.library}).SerializeToString()
    return Computation(
        type=type_fields(signature), tensorflow={"graph": {"value": graph}, "parameter": bound, "result": returned}
    )


def reference(name):
    return Computation(reference={"name": name})


def struct(*elements, **named):
    fields = [{"value": each} for each in elements] + [{"name": name, "value": each} for name, each in named.items()]
    return Computation(struct={"elements": fields})


def select(source, index):
    return Computation(selection={"source": source, "index": index})


def call(function, argument=None):
    return Computation(call={"function": function, "argument": argument})


def intrinsic(uri, parameter, result, *operands):
    function = Computation(type=type_fields(rw.FunctionType(parameter, result)), intrinsic={"name": uri})
    return call(function, struct(*operands) if len(operands) > 1 else operands[0])


def function(name, parameter, result, body):
    return Computation(type=type_fields(rw.FunctionType(parameter, result)), function={"name": name, "value": body})


def block(bindings, result):
    return Computation(block={"locals": [{"name": n, "value": value} for n, value in bindings], "result": result})


def literal(spec, **values):
    tensor = type_fields(spec)["tensor"]
    array = {"dtype": tensor["dtype"], "shape": {"sizes": tensor["sizes"]}, **values}
    return Computation(type=type_fields(spec), literal={"value": array})


def load(message):
    return decode(message.SerializeToString(), "test")


def assert_same(actual, wanted):
    wanted = as_array(wanted)
    assert np.shape(actual) == wanted.shape
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
    else:
        np.testing.assert_array_equal(actual, wanted)


def evaluate(build, arguments, like, unknown=False):
    """Runs a graph whose results have the dtypes and ranks of `like`. `unknown` hides each argument's first size."""
    arguments = [as_array(x) for x in arguments]
    parameters = [rw.TensorType(x.dtype, [None, *x.shape[1:]] if unknown and x.ndim else x.shape) for x in arguments]
    results = [rw.TensorType(x.dtype, [None] * x.ndim) for x in map(as_array, like)]
    program = load(section(rw.StructType(parameters) if arguments else None, rw.StructType(results), build))
    return rw.interpret(program, *arguments)


def check(build, arguments, *wanted, unknown=(False, True)):
    for hidden in unknown:
        for actual, each in zip(evaluate(build, arguments, wanted, hidden), wanted, strict=True):
            assert_same(actual, each)


def training_round():
    """A small round with a bit of everything: the clients fold their data in a variable, and the server adds up."""
    vector, scalar = rw.TensorType(np.float32, [2]), rw.TensorType(np.float32)
    batches = rw.SequenceType(rw.TensorType(np.float32, [None, 2]))

    def train(g, weights, data):
        variable = g.VarHandleOp(shared_name="w")
        g.effect(g.AssignVariableOp(variable, weights))

        def learn(g, count, batch, variable):
            rows = g.StridedSlice(g.Shape(batch), [0], [1], [1], shrink_axis_mask=1)
            g.effect(g.Assert(g.Greater(rows, 0), "a batch is empty"))
            g.effect(g.AssignAddVariableOp(variable, g.Mean(g.MatMul(batch, np.eye(2, dtype="f")), [0])))
            return g.AddV2(count, g.Cast(rows, DstT=np.float32))

        count = g.effect(g.ReduceDataset(data, 0.0, variable, f=g.function(3, learn), Tstate=[np.float32]))
        double, keep = g.function(1, lambda g, x: g.Mul(x, 2.0)), g.function(1, lambda g, x: x)
        return [g.If(g.Greater(count, 2.0), g.ReadVariableOp(variable), then_branch=double, else_branch=keep), count]

    def at(member, placement=rw.CLIENTS, all_equal=None):
        return rw.FederatedType(member, placement, all_equal)

    given, output = rw.StructType([vector, batches]), rw.StructType([vector, scalar])
    sent = intrinsic(
        "federated_broadcast", at(vector, rw.SERVER), at(vector, all_equal=True), select(reference("x"), 0)
    )
    zipped = intrinsic(
        "federated_zip_at_clients", [at(vector), at(batches)], at(given), struct(sent, select(reference("x"), 1))
    )
    local = section(given, output, train)
    trained = intrinsic("federated_map", [rw.FunctionType(given, output), at(given)], at(output), local, reference("z"))
    body = block([("z", zipped)], intrinsic("federated_sum", at(output), at(output, rw.SERVER), trained))
    return function("x", {"weights": at(vector, rw.SERVER), "data": at(batches)}, at(output, rw.SERVER), body)
