sources:
  orders: # fills ods.orders
    type: files
    path: data/orders/*.csv
    key: [order_id] # a later record with the same key replaces the row
    columns: # the other columns are inferred
      amount: decimal(12,2)

  # clicks: {type: http, key: [click_id], keep: first}
  # shop: {type: postgres, url: "${SHOP_URL}", tables: [users, products]}
