name: demo-shop
flush: 10s
history: 1h
listen: {http: "127.0.0.1:${DEMO_PORT:-7470}"}

sources:
  products:
    type: files
    path: data/products.csv
    key: [product_id]
    columns:
      price: decimal(8,2)

  orders: # an order is sent again when it is paid or cancelled
    type: http
    key: [order_id]
    columns:
      order_id: bigint
      user_id: bigint
      product_id: bigint
      quantity: int
      region: varchar
      status: varchar
      created_at: timestamptz

  clicks:
    type: http
    key: [click_id]
    keep: first
    columns:
      click_id: bigint
      user_id: bigint
      page: varchar
      clicked_at: timestamptz
