# With `--env kafka` the same events come from a topic.
sources:
  events:
    type: kafka
    brokers: ${KAFKA_BROKERS}
    topic: ${KAFKA_TOPIC}
    max_lag: 1000000
