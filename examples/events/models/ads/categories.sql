/*---
description: What the dashboard shows
---*/
select dt, category, sum(views) as views, sum(orders) as orders, sum(gmv) as gmv
from dws.traffic
group by dt, category
