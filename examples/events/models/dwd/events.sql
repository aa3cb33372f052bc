/*---
description: Each event once, with its product
partition_by: [dt]
sort_by: [category, region]
checks:
  - unique: event_id
  - {accepted_values: event_type, values: [view, click, order], on_fail: quarantine}
  - {null_rate: brand, max: 5%, on_fail: warn}
---*/
select
    e.event_id,
    e.event_time,
    cast(e.event_time as date) as dt,
    e.event_type,
    e.user_id,
    e.region,
    e.product_id,
    coalesce(p.category, 'unknown') as category,
    p.brand,
    case when e.event_type = 'order' then cast(e.price as decimal(12, 2)) * e.quantity end as amount
from ods.events e
left join ods.products p on e.product_id = p.product_id
