name: events

sources:
  events:
    type: http
    key: [event_id]
    keep: first # an app that retries sends an event twice
    dedupe_window: 7d
    columns:
      event_id: varchar
      event_time: timestamptz
      event_type: varchar
      user_id: bigint
      product_id: bigint
      region: varchar
      price: double
      quantity: int
    partition_by: [day(event_time)]
  products:
    type: files
    path: data/products.csv
    key: [product_id]
