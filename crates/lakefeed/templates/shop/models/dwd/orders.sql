/*---
description: Each order that stands, with its product and amount
checks:
  - not_null: category
  - expect: quantity > 0
---*/
select
    o.order_id, o.user_id, o.region, o.status, o.created_at, o.quantity,
    p.name as product, p.category, o.quantity * p.price as amount
from ods.orders o
left join ods.products p on p.product_id = o.product_id
where o.status <> 'cancelled'
