"""Messages as Confluent's own serializers write them."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import google.type
import grpc_tools
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from grpc_tools import protoc

Serializer = Callable[[Any], bytes]


def record(name: str, /, **fields: Any) -> dict[str, Any]:
    """An Avro record schema."""
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


def avro(
    registry: str,
    topic: str,
    schema: Any,
    part: str = MessageField.VALUE,
    references: tuple[SchemaReference, ...] = (),
) -> Serializer:
    client = SchemaRegistryClient({"url": registry})
    serializer = AvroSerializer(client, Schema(json.dumps(schema), "AVRO", list(references)))
    return lambda value: serializer(value, SerializationContext(topic, part))


def protobuf(registry: str, topic: str, message_type: type, part: str = MessageField.VALUE) -> Serializer:
    serializer = ProtobufSerializer(message_type, SchemaRegistryClient({"url": registry}))
    return lambda message: serializer(message, SerializationContext(topic, part))


def compile_proto(file: Path, into: Path) -> ModuleType:
    """The classes that protoc makes of a file and its neighbours. Their names must be new to the process."""
    includes = [
        file.parent,
        Path(grpc_tools.__file__).with_name("_proto"),
        Path(next(iter(google.type.__path__))).parents[1],
    ]
    sources = [str(each) for each in file.parent.glob("*.proto")]
    assert protoc.main(["protoc", *(f"-I{each}" for each in includes), f"--python_out={into}", *sources]) == 0
    sys.path.insert(0, str(into))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(f"{file.stem}_pb2")
    finally:
        sys.path.remove(str(into))
