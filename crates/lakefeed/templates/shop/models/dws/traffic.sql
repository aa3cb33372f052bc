/*---
description: Views and visitors by minute and page
---*/
select
    date_trunc('minute', clicked_at) as minute, page,
    count(*) as views, count(distinct user_id) as visitors
from ods.clicks
group by 1, 2
