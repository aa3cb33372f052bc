/*---
description: Each order that stands, with its buyer's region and its product's category
partition_by: [dt]
checks:
  - expect: amount >= 0
  - {not_null: category, on_fail: warn}
---*/
select
    o.id as order_id,
    cast(o.created_at as date) as dt,
    date_trunc('minute', o.created_at) as minute,
    o.user_id,
    u.region,
    p.category,
    o.status,
    o.amount
from ods.orders o
left join ods.users u on u.id = o.user_id
left join ods.products p on p.id = o.product_id
where o.status <> 'cancelled'
