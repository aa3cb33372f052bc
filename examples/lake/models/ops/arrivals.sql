/*---
description: Rows by the hour in which they arrived, which a producer's clock cannot shift
---*/
select date_trunc('hour', _ingested_at) as arrived, count(*) as payments, min(updated_at) as oldest_update
from ods.payments
group by 1
