name: test
listen:
  http: 127.0.0.1:46593
  postgres: 127.0.0.1:0
flush: 1h
sources:
  orders:
    type: http
    format: debezium
    key: id
    columns:
      id: int
      user_id: int
      amount: decimal(9,2)
      day: date
    partition_by:
    - month(day)
  visits:
    type: files
    path: data/*.jsonl
