"""The type of each intrinsic's result, and the operands that it refuses."""

import pytest

import rewriter as rw
from rewriter.language.intrinsics import GENERIC_ZERO, INTRINSICS, result_type

ADD, SAME = "(<int32,int32> -> int32)", "(int32 -> int32)"
SELECT = "{int32[2]}@CLIENTS,int32@SERVER,float32[9]@SERVER,(<float32[9],int32> -> float32)"

TYPED = [
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32,{ADD},{ADD},(int32 -> bool)>", "bool@SERVER"),
    ("federated_aggregate", f"<int32@CLIENTS,int32,{ADD},{ADD},{SAME}>", "int32@SERVER"),
    (
        "federated_aggregate",
        "<{int8}@CLIENTS,int8[0],(<int8[?],int8> -> int8[?]),(<int8[?],int8[?]> -> int8[?]),(int8[?] -> int8[?])>",
        "int8[?]@SERVER",
    ),
    ("federated_apply", "<(<a=int32> -> bool),<int32>@SERVER>", "bool@SERVER"),
    ("federated_map", f"<{SAME},int32@CLIENTS>", "{int32}@CLIENTS"),
    ("federated_map_all_equal", f"<{SAME},int32@CLIENTS>", "int32@CLIENTS"),
    ("federated_zip_at_server", "<a=int32@SERVER,b=<bool@SERVER>>", "<a=int32,b=<bool>>@SERVER"),
    ("federated_zip_at_clients", "<int32@CLIENTS,{bool}@CLIENTS>", "{<int32,bool>}@CLIENTS"),
    ("federated_zip_all_equal", "<int32@CLIENTS>", "<int32>@CLIENTS"),
    ("federated_value_at_server", "int32*", "int32*@SERVER"),
    ("federated_value_at_clients", "int32", "int32@CLIENTS"),
    ("federated_eval_at_server", "( -> int32)", "int32@SERVER"),
    ("federated_eval_at_clients", "( -> int32)", "{int32}@CLIENTS"),
    ("federated_client_position", None, "{int64[2]}@CLIENTS"),
    ("federated_broadcast", "int32@SERVER", "int32@CLIENTS"),
    ("federated_sum", "{<int8,float16[2]>}@CLIENTS", "<int8,float16[2]>@SERVER"),
    ("federated_min", "{uint8}@CLIENTS", "uint8@SERVER"),
    ("federated_max", "float32@CLIENTS", "float32@SERVER"),
    ("federated_mean", "{float16}@CLIENTS", "float16@SERVER"),
    ("federated_weighted_mean", "<{float32[2]}@CLIENTS,{int64}@CLIENTS>", "float32[2]@SERVER"),
    ("federated_secure_sum", "<{<int32,int8[2]>}@CLIENTS,int32>", "<int32,int8[2]>@SERVER"),
    ("federated_secure_sum_bitwidth", "<{<int32,int8>}@CLIENTS,<int32,int64>>", "<int32,int8>@SERVER"),
    ("federated_secure_modular_sum", "<{uint8}@CLIENTS,int32>", "uint8@SERVER"),
    ("federated_select", f"<{SELECT}>", "{float32*}@CLIENTS"),
    ("federated_secure_select", f"<{SELECT}>", "{float32*}@CLIENTS"),
    ("generic_plus", "<int32@CLIENTS,{int32}@CLIENTS>", "{int32}@CLIENTS"),
    ("generic_multiply", "<<int32,int32[2]>,int32>", "<int32,int32[2]>"),
    ("generic_divide", "<float32[2]@SERVER,float32@SERVER>", "float32[2]@SERVER"),
    ("sequence_map", "<(int32 -> bool),int32*>", "bool*"),
    ("sequence_reduce", f"<int32*,int32,{ADD}>", "int32"),
    ("sequence_sum", "<int32,float32>*", "<int32,float32>"),
    ("sequence_length", "bool*", "int64"),
    ("sequence_at", "<bool*,int64>", "bool"),
    ("cond", "<bool,( -> int32[2]),( -> int32[3])>", "int32[?]"),
    ("while_loop", f"<int32,(int32 -> bool),{SAME}>", "int32"),
    ("scan", "<bool[5,2],int32,(<int32,bool[2]> -> <int32,int8[3]>)>", "<int32,int8[5,3]>"),
]

REFUSED = [
    ("federated_aggregate", f"<int32@SERVER,int32,{ADD},{ADD},{SAME}>", "value"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,float32,{ADD},{ADD},{SAME}>", "zero"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32@SERVER,{ADD},{ADD},{SAME}>", "zero"),
    ("federated_aggregate", f"<{{bool}}@CLIENTS,int32,{ADD},{ADD},{SAME}>", "accumulate"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32,(<int32,int32> -> bool),{ADD},{SAME}>", "accumulate's result"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32,{ADD},{SAME},{SAME}>", "merge"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32,{ADD},(<int32,int32> -> bool),{SAME}>", "merge's result"),
    ("federated_aggregate", f"<{{int32}}@CLIENTS,int32,{ADD},{ADD},(bool -> bool)>", "report"),
    ("federated_apply", f"<{SAME},int32@CLIENTS>", "arg"),
    ("federated_map", "<(int32 -> int32@SERVER),{int32}@CLIENTS>", "fn"),
    ("federated_map", "<(<int32> -> bool),{<a=int32>}@CLIENTS>", "fn"),
    ("federated_map_all_equal", f"<{SAME},{{int32}}@CLIENTS>", "arg"),
    ("federated_zip_at_clients", "<int32@SERVER,{bool}@CLIENTS>", "each field of value"),
    ("federated_value_at_server", SAME, "value"),
    ("federated_broadcast", "int32@CLIENTS", "value"),
    ("federated_sum", "{bool}@CLIENTS", "value"),
    ("federated_sum", "{int32[?]}@CLIENTS", "value"),
    ("federated_mean", "{int32}@CLIENTS", "value"),
    ("federated_weighted_mean", "<{float32}@CLIENTS,{float32[2]}@CLIENTS>", "weight"),
    ("federated_secure_sum", "<{float32}@CLIENTS,int32>", "value"),
    ("federated_secure_sum", "<{int32}@CLIENTS,int32@SERVER>", "bound"),
    ("federated_select", f"<{SELECT.replace('int32[2]', 'int64[2]')}>", "client_keys"),
    ("generic_plus", "<int32@SERVER,int32@CLIENTS>", "right"),
    ("generic_divide", "<int32,int32>", "left"),
    ("sequence_reduce", f"<int32,int32,{ADD}>", "value"),
    ("cond", "<bool[1],( -> int32),( -> int32)>", "predicate"),
    ("cond", "<bool,( -> int32),( -> int64)>", "if_false's result"),
    ("while_loop", f"<int32,{SAME},{SAME}>", "test's result"),
    ("scan", "<<bool[5],bool[4]>,int32,(<int32,<bool,bool>> -> <int32,<>>)>", "xs"),
]


def type_of(text):
    return text and rw.parse(f"(x:{text} -> x)").type_signature.parameter


@pytest.mark.parametrize(("uri", "argument", "result"), TYPED)
def test_result_type(uri, argument, result):
    assert str(result_type(uri, type_of(argument))) == result


@pytest.mark.parametrize(("uri", "argument", "operand"), REFUSED)
def test_a_refusal_names_the_operand(uri, argument, operand):
    with pytest.raises(TypeError, match=f"^{uri}: `{operand}` must be .*, but is "):
        result_type(uri, type_of(argument))


def test_every_intrinsic_has_a_case():
    assert {uri for uri, _, _ in TYPED} == INTRINSICS - {GENERIC_ZERO}
