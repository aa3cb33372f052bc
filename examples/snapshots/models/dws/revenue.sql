/*---
description: What was paid on each day, as of now
checks:
  - expect: revenue >= 0
---*/
select day, sum(amount) as revenue, count(*) as payments
from ods.payments
group by day
