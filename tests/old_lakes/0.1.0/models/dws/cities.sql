/*---
checks: [not_null: city]
---*/
select city, count(distinct user_id) as buyers, sum(amount) as revenue, max(amount) as most
from ods.orders join ods.users on user_id = users.id
group by 1
