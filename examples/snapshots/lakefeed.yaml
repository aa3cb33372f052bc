name: snapshots
sources:
  payments:
    type: files
    path: data/*.csv
    key: [payment_id]
    columns: {payment_id: bigint, day: date, account: varchar, amount: "decimal(12,2)"}
