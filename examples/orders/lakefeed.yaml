name: orders
timezone: Asia/Shanghai # decides where a day begins, for the wall and for every later report

sources:
  shop:
    type: mysql
    url: ${SHOP_URL}
    tables:
      orders:
        partition_by: [day(created_at)]
      products:
      users:
        exclude_columns: [email]
