"""The protobuf messages that we read, with only the fields that we need. Names are ours; numbers are the format's."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from rewriter.importers.tff.limits import Damaged

_LISTED = ("bool", "int32", "int64", "uint32", "uint64", "float", "double", "bytes")

# name=number:type, then * if it repeats, or | if it is one of the message's alternatives, which are called `kind`.
_SCHEMA = {
    # TensorFlow Federated
    "Value": "computation=2:Computation",
    "Computation": """type=1:Type tensorflow=2:TensorFlow| intrinsic=3:Name| function=4:Local| block=5:Block|
        reference=6:Name| call=7:Call| struct=8:Struct| selection=9:Selection| data=10:Opaque| placement=11:Name|
        xla=12:Opaque| literal=14:Literal|""",
    "Opaque": "",
    "Name": "name=1:string",
    "Local": "name=1:string value=2:Computation",
    "Block": "locals=1:Local* result=2:Computation",
    "Call": "function=1:Computation argument=2:Computation",
    "Struct": "elements=1:Local*",
    "Selection": "source=1:Computation name=2:string index=3:int32",
    "Literal": "value=1:Array",
    "Array": """dtype=1:int32 shape=2:ArrayShape content=18:bytes| bool=3:Bools| int8=4:Int32s| int16=5:Int32s|
        int32=6:Int32s| int64=7:Int64s| uint8=8:Int32s| uint16=9:Int32s| uint32=10:Uint32s| uint64=11:Uint64s|
        float16=12:Int32s| float32=13:Floats| float64=14:Doubles| str=17:Bytess|""",
    "ArrayShape": "sizes=1:int64*",
    **{f"{scalar.title()}s": f"values=1:{scalar}*" for scalar in _LISTED},
    "Type": """function=1:FunctionType| struct=2:StructType| sequence=3:SequenceType| tensor=4:TensorType|
        abstract=5:Opaque| placement=6:Opaque| federated=7:FederatedType|""",
    "FunctionType": "parameter=1:Type result=2:Type",
    "StructType": "elements=1:Field*",
    "Field": "name=1:string value=2:Type",
    "SequenceType": "element=1:Type",
    "TensorType": "dtype=1:int32 sizes=2:int64* unknown_rank=3:bool",
    "FederatedType": "placement=1:Placement all_equal=2:bool member=3:Type",
    "Placement": "value=2:Name",
    "TensorFlow": "graph=1:Any parameter=2:Binding result=3:Binding initializer=4:string session_token=6:string",
    "Any": "value=2:bytes",
    "Binding": "struct=1:Bindings| tensor=2:Name| sequence=3:SequenceBinding|",
    "Bindings": "elements=1:Binding*",
    "SequenceBinding": "name=2:string",
    # TensorFlow. A map travels as a repeated pair.
    "Graph": "nodes=1:Node* library=2:Library",
    "Library": "functions=1:Function*",
    "Function": "signature=1:Signature nodes=3:Node* returns=4:Pair* control_returns=6:Pair*",
    "Signature": "name=1:string inputs=2:Name* outputs=3:Name*",
    "Pair": "key=1:string value=2:string",
    "Node": "name=1:string op=2:string inputs=3:string* attributes=5:NamedAttribute*",
    "NamedAttribute": "key=1:string value=2:Attribute",
    "Attribute": """list=1:List| text=2:bytes| integer=3:int64| real=4:float| flag=5:bool| dtype=6:int32|
        shape=7:Shape| tensor=8:Tensor| function=10:Name|""",
    "List": "text=2:bytes* integer=3:int64* real=4:float* flag=5:bool* dtype=6:int32* shape=7:Shape* function=9:Name*",
    "Shape": "dimensions=2:Dimension* unknown_rank=3:bool",
    "Dimension": "size=1:int64",
    "Tensor": """dtype=1:int32 shape=2:Shape content=4:bytes float32=5:float* float64=6:double* int32=7:int32*
        str=8:bytes* int64=10:int64* bool=11:bool* float16=13:int32* uint32=16:uint32* uint64=17:uint64*""",
}


def _pool() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tff.proto", package="tff", syntax="proto3")
    for title, fields in _SCHEMA.items():
        message = file.message_type.add(name=title)
        if "|" in fields:
            message.oneof_decl.add(name="kind")
        for name, number, type_, mark in re.findall(r"(\w+)=(\d+):(\w+)([*|]?)", fields):
            message.field.add(
                name=name,
                number=int(number),
                label=kinds.LABEL_REPEATED if mark == "*" else kinds.LABEL_OPTIONAL,
                type=kinds.TYPE_MESSAGE if type_ in _SCHEMA else getattr(kinds, f"TYPE_{type_.upper()}"),
                type_name=f".tff.{type_}" if type_ in _SCHEMA else None,
                oneof_index=0 if mark == "|" else None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _pool()


def message_class(title: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tff.{title}"))


def parse(title: str, data: bytes) -> Any:
    try:
        return message_class(title).FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Damaged(
            f"its {title} message is cut short, corrupt, or nested past protobuf's limit of 100 levels"
        ) from None
