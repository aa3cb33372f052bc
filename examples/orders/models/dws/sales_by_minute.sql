/*---
description: Orders and revenue by minute, category and region
---*/
select dt, minute, category, region, count(*) as orders, sum(amount) as revenue
from dwd.orders
group by dt, minute, category, region
