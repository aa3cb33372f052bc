/*---
description: Sales by minute, region and category
---*/
select
    date_trunc('minute', created_at) as minute, region, category,
    count(*) as orders, sum(amount) as revenue
from dwd.orders
group by 1, 2, 3
