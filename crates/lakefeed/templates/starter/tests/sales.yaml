name: orders of one day and category add up
model: dws.sales
given:
  ods.orders:
    - {order_id: 1, category: books, amount: 10.50, created_at: "2026-03-01 09:00:00"}
    - {order_id: 2, category: books, amount: 4.25, created_at: "2026-03-01 17:00:00"}
expect:
  - {day: "2026-03-01", category: books, orders: 2, revenue: 14.75}
