"""Sends the history of some payments and their shipments, shuffled, with Confluent's serializers."""

import argparse
import json
import os
import random
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import grpc
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

SCHEMAS = Path(__file__).with_name("schemas")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first payment's id")
    parser.add_argument("--evolved", action="store_true", help="use a schema with one more field")
    options = parser.parse_args()

    schema = json.loads((SCHEMAS / "payment.avsc").read_text())
    if options.evolved:
        schema["fields"].append({"name": "channel", "type": ["null", "string"], "default": None})
    sys.path += [str(SCHEMAS), str(Path(grpc.__file__).parents[1] / "grpc_tools/_proto")]
    shipment = grpc.protos("shipment.proto").Shipment
    registry = SchemaRegistryClient({"url": os.environ["REGISTRY_URL"]})
    serializers = {
        "payments": AvroSerializer(registry, json.dumps(schema)),
        "shipments": ProtobufSerializer(shipment, registry),
    }

    messages: list[tuple[str, int, object]] = []
    for number in range(options.first, options.first + options.count):
        created = datetime.now(UTC) - timedelta(minutes=random.uniform(10, 120))
        times = [created + timedelta(minutes=step) for step in range(3)]
        payment = {"payment_id": number, "customer_id": number % 500, "amount": Decimal(number % 9000) / 100}
        for status, time in zip(["OPEN", "PAID", "REFUNDED"][: 1 + number % 3], times, strict=False):
            change = {"status": status, "created_at": created, "updated_at": time, "channel": "app"}
            messages.append(("payments", number, payment | change))
        for stage, time in zip(["PACKED", "DELIVERED"][: number % 3], times, strict=False):
            messages.append(("shipments", number, shipment(payment_id=number, stage=stage, updated_at=time)))
    random.shuffle(messages)

    producer = Producer({"bootstrap.servers": os.environ["KAFKA_BROKERS"], "queue.buffering.max.messages": 0})
    for topic, number, message in messages:
        value = serializers[topic](message, SerializationContext(topic, MessageField.VALUE))
        producer.produce(topic, value, str(number))
    if producer.flush(60):
        sys.exit("some messages were not stored")


if __name__ == "__main__":
    main()
