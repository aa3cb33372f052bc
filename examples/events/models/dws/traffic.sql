/*---
description: Traffic and sales by day, category and region
partition_by: [dt]
checks:
  - expect: gmv >= 0
---*/
select
    dt,
    category,
    region,
    count(*) filter (where event_type = 'view') as views,
    count(*) filter (where event_type = 'click') as clicks,
    count(*) filter (where event_type = 'order') as orders,
    count(distinct user_id) as visitors,
    coalesce(sum(amount), 0) as gmv
from dwd.events
group by dt, category, region
