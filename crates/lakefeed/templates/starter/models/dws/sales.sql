/*---
description: Sales by day and category
checks:
  - not_null: category
  - expect: revenue >= 0
---*/
select cast(created_at as date) as day, category, count(*) as orders, sum(amount) as revenue
from ods.orders
group by 1, 2
