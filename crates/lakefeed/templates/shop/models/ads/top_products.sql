/*---
description: The five products with the most revenue
---*/
select product, sum(amount) as revenue, count(distinct user_id) as buyers
from dwd.orders
group by 1
order by revenue desc
limit 5
