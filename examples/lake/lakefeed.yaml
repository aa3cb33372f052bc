name: lake
upkeep:
  heavy_work: "01:00-06:00" # keeps compaction out of the peak hours

sources:
  payments:
    type: kafka
    brokers: ${KAFKA_BROKERS}
    topic: payments
    format: avro
    registry: ${REGISTRY_URL}
    max_lag: 15m
    key: [payment_id]
    keep: {latest_by: updated_at} # updates arrive out of order
    partition_by: [hour(created_at), "bucket(16, customer_id)"]
  shipments:
    type: kafka
    brokers: ${KAFKA_BROKERS}
    topic: shipments
    format: protobuf
    registry: ${REGISTRY_URL}
    max_lag: 15m
    key: [payment_id]
    keep: {latest_by: updated_at}
    partition_by: [day(updated_at)]

sinks:
  hudi: {type: hudi, path: hudi, tables: ["ods.*"]} # partitioned as the tables are
