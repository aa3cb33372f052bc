/*---
description: The line on the wall display
---*/
select minute, sum(revenue) as revenue, sum(orders) as orders
from dws.sales
group by 1
