/*---
description: Distinct buyers of each day, which cannot be added up from minutes
---*/
select dt, count(distinct user_id) as buyers
from dwd.orders
group by dt
