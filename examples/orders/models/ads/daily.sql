/*---
description: One row a day for the wall display
---*/
select s.dt, s.orders, s.revenue, b.buyers
from (
    select dt, sum(orders) as orders, sum(revenue) as revenue
    from dws.sales_by_minute
    group by dt
) s
join dws.buyers_by_day b on b.dt = s.dt
